#include "cpu/group.h"

#include <utility>

#include "core/pieces.h"
#include "cpu/kernels.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"

namespace jaxkern::cpu {
namespace {

// Lists positions [begin, end) at the cursors of their segments. Threads write to the same cache
// lines of `order`, so each asks for a batch of them before it stores.
void place(Indices ids, u64 shared, u64 segments, u64 begin, u64 end, u32* cursors, u32* order) {
  u32 slots[tuning::cpu::kSortBatch];
  for (u64 first = begin; first < end; first += tuning::cpu::kSortBatch) {
    u64 last = lesser(first + tuning::cpu::kSortBatch, end);
    for_each_key(ids, shared, segments, first, last, [&](u64 p, u64 key) {
      u32 slot = cursors[key]++;
      prefetch_to_write(order + slot, sizeof(u32));
      slots[p - first] = slot;
    });
    for (u64 p = first; p < last; ++p) order[slots[p - first]] = u32(p);
  }
}

// Each chunk of positions has its own counters, so the chunks run in parallel and stay stable.
void counting_sort(const Pool& pool, Indices ids, u64 shared, u64 positions, u64 segments,
                   u32* order, u32* offsets, Scratch scratch) {
  u64 bins = segments + 1;
  u64 chunks = lesser(lesser(pool.threads(), pool.tasks_for(positions * 8)),
                      lesser(scratch.room<u32>(), 2 * positions) / bins);
  chunks = greater(chunks, u64{1});
  u32* counters = scratch.take<u32>(chunks * bins);
  pool.for_each(chunks, [&](u64 c) {
    u32* mine = counters + c * bins;
    std::fill_n(mine, bins, 0);
    for_each_key(ids, shared, segments, cut(positions, chunks, c), cut(positions, chunks, c + 1),
                 [mine](u64, u64 key) { ++mine[key]; });
  });
  u32 start = 0;
  for (u64 key = 0; key < bins; ++key) {
    offsets[key] = start;
    for (u64 c = 0; c < chunks; ++c) start += std::exchange(counters[c * bins + key], start);
  }
  pool.for_each(chunks, [&](u64 c) {
    place(ids, shared, segments, cut(positions, chunks, c), cut(positions, chunks, c + 1),
          counters + c * bins, order);
  });
}

// Takes time in proportion to the positions, however many segments there are.
Segments radix_sort(const ScatterCall& call, Scratch& scratch) {
  constexpr u64 kBins = u64{1} << tuning::cpu::kSortDigitBits;
  const Extents& e = call.extents;
  u64 *items = scratch.take<u64>(e.positions() + 1), *spare = scratch.take<u64>(e.positions() + 1);
  u64 count = 0, padding = e.segments();
  for_each_key(call.indices, e.shared, padding, 0, e.positions(), [&](u64 p, u64 key) {
    items[count] = key << 32 | p;
    count += key != padding;
  });
  if (count < kBins / 8) {
    std::sort(items, items + count);
  } else {
    for (int shift = 32; shift < 32 + bit_width(padding - 1);
         shift += tuning::cpu::kSortDigitBits) {
      u32 next[kBins] = {}, start = 0;
      for (u64 i = 0; i < count; ++i) ++next[(items[i] >> shift) % kBins];
      for (u32& n : next) start += std::exchange(n, start);
      for (u64 i = 0; i < count; ++i) spare[next[(items[i] >> shift) % kBins]++] = items[i];
      std::swap(items, spare);
    }
  }
  u32 *keys = reinterpret_cast<u32*>(spare), *offsets = keys + count;
  u32* order = scratch.take<u32>(count);
  u64 found = 0;
  for (u64 i = 0; i < count; ++i) {
    order[i] = u32(items[i]);
    if (i > 0 && items[i] >> 32 == items[i - 1] >> 32) continue;
    keys[found] = u32(items[i] >> 32);
    offsets[found++] = u32(i);
  }
  offsets[found] = u32(count);
  return {found, count, offsets, order, keys};
}

void offsets_of_sorted(Indices ids, u64 positions, u64 segments, u32* offsets) {
  u64 p = 0, next = 0;
  while (p < positions && !ids.valid(ids[p])) ++p;
  for (; p < positions && ids.valid(ids[p]); ++p) {
    for (u64 key = ids[p]; next <= key;) offsets[next++] = u32(p);
  }
  std::fill(offsets + next, offsets + segments + 1, u32(p));
}

}  // namespace

Segments find_segments(const Pool& pool, const ScatterCall& call) {
  Scratch scratch = call.scratch;
  u64 positions = call.extents.positions(), segments = call.extents.segments();
  if (call.plan) return {segments, positions, call.plan + positions, call.plan, nullptr};
  if (is_sparse(call)) return radix_sort(call, scratch);
  u32 *offsets = scratch.take<u32>(segments + 1), *order = nullptr;
  if (call.sorted) {
    offsets_of_sorted(call.indices, positions, segments, offsets);
  } else {
    order = scratch.take<u32>(positions);
    counting_sort(pool, call.indices, call.extents.shared, positions, segments, order, offsets,
                  scratch);
  }
  return {segments, positions, offsets, order, nullptr};
}

void for_each_batch(const Pool& pool, u64 batch, u64 bytes_each, Scratch scratch,
                    const std::function<void(const Pool&, u64, Scratch)>& body) {
  // Each share must hold what one entry needs, its alignment included.
  constexpr u64 kMaxShares = 128;
  u64 workers = lesser(lesser(pool.threads(), pool.tasks_for(batch * bytes_each)), kMaxShares);
  if (batch < workers && pool.tasks_for(bytes_each) > batch) {
    for (u64 b = 0; b < batch; ++b) body(pool, b, scratch);
    return;
  }
  workers = lesser(workers, batch);
  pool.for_each(workers, [&](u64 w) {
    Pool alone;
    for (u64 b = cut(batch, workers, w); b < cut(batch, workers, w + 1); ++b) {
      body(alone, b, scratch.share(w, workers));
    }
  });
}

void run(const Pool& pool, const GroupCall& call) {
  u64 stride = call.positions + call.segments + 1;
  for_each_batch(pool, call.batch, stride * 8, call.scratch,
                 [&](const Pool& inner, u64 b, Scratch scratch) {
                   u32* plan = call.plan + b * stride;
                   counting_sort(inner, call.ids.from(b * call.positions), 1, call.positions,
                                 call.segments, plan, plan + call.positions, scratch);
                 });
}

}  // namespace jaxkern::cpu
