#include "cpu/instruction_set.h"
#include "cpu/kernels.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"

namespace jaxkern::cpu {
namespace {

template <class Bytes>
void gather_rows(const GatherCall& call, Bytes bytes, u64 plane, u64 begin, u64 end) {
  const Extents e = call.extents;
  Indices indices = call.indices.from(plane / e.outer * e.positions());
  const void* x = advance(call.x, plane * e.segments() * bytes);
  void* out = advance(call.out, plane * e.positions() * bytes);
  if (bytes == 4 && e.shared == 1 && !indices.wide && indices.bound <= kMaxPositions &&
      common_word(x, out) >= 4) {
    u32 fill;
    for (u32 i = 0; i < 4; ++i)
      reinterpret_cast<u8*>(&fill)[i] = static_cast<const u8*>(call.fill)[i % call.element_size];
    auto* ids = static_cast<const u32*>(indices.data) + begin;
    u32* words = static_cast<u32*>(out) + begin;
    const auto gather_words = row_loops().gather_words;
    return write_ahead(words, end - begin, words + (end - begin), [=](u64 first, u64 last) {
      gather_words(static_cast<const u32*>(x), u32(indices.bound), ids + first, fill, words + first,
                   last - first);
    });
  }
  // The processor overlaps the loads of narrow rows by itself.
  const bool prefetches = bytes >= tuning::cpu::kCacheLine && e.shared == 1;
  for_each_index(
      indices, e.shared, begin, end,
      [=](u64 p, u64 key) {
        if (u64 ahead = p + tuning::cpu::kPrefetchCopies; prefetches && ahead < end) {
          if (u64 later = indices[ahead]; indices.valid(later)) {
            prefetch_to_read(advance(x, later * bytes), bytes);
          }
          prefetch_to_write(advance(out, ahead * bytes), bytes);
        }
        copy_row(advance(out, p * bytes), advance(x, key * bytes), bytes);
      },
      [=, &call](u64 p) {
        fill_elements(advance(out, p * bytes), e.row, call.element_size, call.fill);
      });
}

}  // namespace

void run(const Pool& pool, const GatherCall& call) {
  const Extents& e = call.extents;
  if (e.row == 0) return;
  with_row_bytes(e.row * call.element_size, [&](auto bytes) {
    pool.for_ranges(e.planes() * e.positions(), 2 * bytes + 4, [&](u64 begin, u64 end) {
      for_each_row(begin, end, e.positions(), [&](u64 plane, u64 first, u64 last) {
        gather_rows(call, bytes, plane, first, last);
      });
    });
  });
}

}  // namespace jaxkern::cpu
