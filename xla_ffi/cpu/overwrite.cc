#include "cpu/overwrite.h"

#include "cpu/prefetch.h"
#include "cpu/rows.h"

namespace jaxkern::cpu {
namespace {

void overwrite_narrow(const ScatterCall& call, const void* updates, void* out) {
  with_row_bytes(call.row_bytes(), [&](auto bytes) {
    auto copy = [=](u64 p, u64 key) {
      copy_row(advance(out, key * bytes), advance(updates, p * bytes), bytes);
    };
    for_each_index(call.indices, call.extents.shared, 0, call.extents.positions(), copy,
                   [](u64) {});
  });
}

// Copies the rows bound for [low, high). Listing them first costs no mispredicted branches, and
// tells which rows to ask for.
void overwrite_wide(const ScatterCall& call, u64 low, u64 high, const void* updates, void* out) {
  const Extents& e = call.extents;
  const u64 bytes = call.row_bytes();
  struct {
    u32 from, to;
  } moves[tuning::cpu::kWindowRows];
  for (u64 first = 0; first < e.positions(); first += tuning::cpu::kWindowRows) {
    u64 count = 0, last = lesser(first + tuning::cpu::kWindowRows, e.positions());
    for_each_key(call.indices, e.shared, e.segments(), first, last, [&](u64 p, u64 key) {
      moves[count] = {u32(p), u32(key)};
      count += key - low < high - low;
    });
    for (u64 i = 0; i < count; ++i) {
      if (u64 later = i + tuning::cpu::kPrefetchCopies; later < count) {
        prefetch_to_read(advance(updates, moves[later].from * bytes), bytes);
        prefetch_to_write(advance(out, moves[later].to * bytes), bytes);
      }
      memcpy(advance(out, moves[i].to * bytes), advance(updates, moves[i].from * bytes), bytes);
    }
  }
}

}  // namespace

// Threads own ranges of destinations and each reads every index, which pays only for wide rows.
void overwrite_rows(const Pool& pool, const ScatterCall& call) {
  const Extents& e = call.extents;
  const u64 bytes = call.row_bytes(), plane_bytes = e.positions() * (2 * bytes + 4);
  const bool wide = bytes >= tuning::cpu::kCacheLine;
  u64 threads = lesser(pool.tasks_for(e.outer * plane_bytes), pool.threads());
  u64 parts = wide ? ceil_div(threads, e.outer) : 1;
  pool.for_ranges(e.outer * parts, plane_bytes, [&](u64 begin, u64 end) {
    for (u64 task = begin; task < end; ++task) {
      u64 plane = task / parts, part = task % parts;
      const void* updates = advance(call.updates, plane * e.positions() * bytes);
      void* out = advance(call.out, plane * call.plane_rows * bytes);
      if (wide) {
        overwrite_wide(call, cut(e.segments(), parts, part), cut(e.segments(), parts, part + 1),
                       updates, out);
      } else {
        overwrite_narrow(call, updates, out);
      }
    }
  });
}

}  // namespace jaxkern::cpu
