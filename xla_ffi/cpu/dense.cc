#include "cpu/kernels.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"

namespace jaxkern::cpu {

void copy(const Pool& pool, void* to, const void* from, u64 bytes) {
  if (to == from) return;
  pool.for_ranges(bytes, 2, [&](u64 begin, u64 end) {
    memcpy(advance(to, begin), advance(from, begin), end - begin);
  });
}

void run(const Pool& pool, const FillCall& call) {
  with_word(call.element_size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    T* cells = static_cast<T*>(call.out);
    pool.for_ranges(call.batch * call.elements, sizeof(T), [&](u64 begin, u64 end) {
      for_each_row(begin, end, call.elements, [&](u64 b, u64 first, u64 last) {
        T value{}, *out = cells + b * call.elements + first;
        if (call.values) memcpy(&value, advance(call.values, b * sizeof(T)), sizeof(T));
        write_ahead(out, last - first, cells + end,
                    [=](u64 from, u64 to) { std::fill(out + from, out + to, value); });
      });
    });
  });
}

void run(const Pool& pool, const Copy2dCall& call) {
  u32 size = call.element_size;
  copy(pool, call.out, call.dst, call.batch * call.to.elements * size);
  pool.for_ranges(call.batch * call.rows * call.cols, 2 * size, [&](u64 begin, u64 end) {
    u64 b = begin / call.cols / call.rows;
    for_each_row(begin, end, call.cols, [&](u64 line, u64 first, u64 last) {
      if (line == (b + 1) * call.rows) ++b;
      Copy2dCall::Row row = call.row(b, line - b * call.rows);
      if (first >= row.count) return;
      memcpy(advance(call.out, (row.to + first) * size),
             advance(call.src, (row.from + first) * size),
             (lesser(last, row.count) - first) * size);
    });
  });
}

void run(const Pool& pool, const TriCall& call) {
  if (call.cols == 0) return;
  with_word(call.element_size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    u64 lines = call.outer * call.rows;
    pool.for_ranges(call.batch * lines, 2 * call.cols * sizeof(T), [&](u64 begin, u64 end) {
      const T* limit = static_cast<T*>(call.out) + end * call.cols;
      for_each_row(begin, end, lines, [&](u64 b, u64 first, u64 last) {
        T fill = static_cast<const T*>(call.fill)[b];
        for (u64 line = first, i = first % call.rows; line < last; ++line) {
          const T* x = static_cast<const T*>(call.x) + (b * lines + line) * call.cols;
          T* out = static_cast<T*>(call.out) + (b * lines + line) * call.cols;
          Interval kept = call.kept(b, i);
          write_ahead(out, call.cols, limit, [=](u64 from, u64 to) {
            u64 low = clamp<u64>(kept.begin, from, to), high = clamp<u64>(kept.end, from, to);
            std::fill(out + from, out + low, fill);
            std::copy(x + low, x + high, out + low);
            std::fill(out + high, out + to, fill);
          });
          if (++i == call.rows) i = 0;
        }
      });
    });
  });
}

}  // namespace jaxkern::cpu
