// Ordered float sums of a column, in shared memory.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "core/runs.h"
#include "cuda/resident_column.cuh"

namespace jaxkern::cuda::resident {

constexpr u32 kOrderedPositions = kResidentThreads * kResidentItems;
constexpr u32 kEnd = kOrderedPositions;  // Of a list of positions.
static_assert(kOrderedPositions < 1 << 16 && kResidentSegments < 1 << 16);

// Lists of positions. The end of a list links to itself, and has the value -0.0.
template <class Acc>
struct Lists {
  Acc* values;
  u16* next;

  // Sums a list in position order, unless it has more than a few.
  JK_DEVICE bool sum_if_short(u32 p, Acc& sum) const {
    constexpr int kFew = 5;
    u32 few[kFew];
    JK_UNROLL
    for (int i = 0; i < kFew; ++i, p = next[p]) {
      few[i] = p;
      JK_UNROLL
      for (int j = i; j > 0; --j) {
        u32 low = lesser(few[j - 1], few[j]);
        few[j] = greater(few[j - 1], few[j]), few[j - 1] = low;
      }
    }
    if (p != kEnd) return false;
    sum = -Acc(0);
    JK_UNROLL
    for (u32 position : few) sum += values[position];
    return true;
  }

  JK_DEVICE bool is_too_long(u32 p) const {
#pragma unroll 1
    for (u32 i = 0; i < kResidentListLength && p != kEnd; ++i) p = next[p];
    return p != kEnd;
  }

  // Walks the list again for each of its positions.
  JK_DEVICE Acc sum(u32 head) const {
    Acc sum = -Acc(0);
#pragma unroll 1
    for (u32 floor = 0;; ++floor) {
      u32 gap = kEnd - floor;
#pragma unroll 1
      for (u32 p = head; p != kEnd; p = next[p]) gap = lesser(gap, p - floor);
      floor += gap;
      if (floor == kEnd) return sum;
      sum += values[floor];
    }
  }
};

// Links the positions of each segment into a list, in any order, and sums each as a single run.
// Returns false, having written nothing, if a list is too long for that to pay.
template <class T>
JK_DEVICE bool sum_in_lists(const Column<T>& column) {
  using Acc = typename Sum<T>::Acc;
  static_assert(kResidentListLength < kRun);
  union Head {
    u32 position;
    Acc sum;
  };
  Head* heads = reinterpret_cast<Head*>(memory);
  Acc* values = reinterpret_cast<Acc*>(heads + column.segments);
  u16* next = reinterpret_cast<u16*>(values + kEnd + 1);
  u32 keys[kResidentItems];
  T updates[kResidentItems];
  column.load_keys(threadIdx.x, kResidentThreads, keys);
  JK_UNROLL
  for (int u = 0; u < kResidentItems; ++u)
    updates[u] = column.update(threadIdx.x + u * kResidentThreads);
  column.prefetch_cells();
  for (u32 key = threadIdx.x; key < column.segments; key += kResidentThreads)
    heads[key].position = kEnd;
  if (threadIdx.x == 0) values[kEnd] = -Acc(0), next[kEnd] = kEnd;
  __syncthreads();
  JK_UNROLL
  for (u32 u = 0, p = threadIdx.x; u < kResidentItems; ++u, p += kResidentThreads) {
    if (keys[u] != column.segments) keys[u] = atomicExch(&heads[keys[u]].position, p);
  }
  JK_UNROLL
  for (u32 u = 0, p = threadIdx.x; u < kResidentItems; ++u, p += kResidentThreads) {
    next[p] = keys[u], values[p] = widen(updates[u]);
  }
  __syncthreads();

  static_assert(kResidentSegments <= 64 * kResidentThreads);
  const Lists<Acc> lists{values, next};
  u64 longer = 0;
  bool too_long = false;
  for (u32 key = threadIdx.x; key < column.segments && !too_long; key += kResidentThreads) {
    if (lists.sum_if_short(heads[key].position, heads[key].sum)) continue;
    longer |= u64{1} << key / kResidentThreads;
    too_long = lists.is_too_long(heads[key].position);
  }
  if (__syncthreads_or(too_long)) return false;
  for (; longer != 0; longer &= longer - 1) {
    Head& head = heads[(__ffsll(longer) - 1) * kResidentThreads + threadIdx.x];
    head.sum = lists.sum(head.position);
  }
  column.rewrite([&](u32 key, T cell) { return Sum<T>().store(widen(cell) + heads[key].sum); });
  return true;
}

using BlockSort = cub::BlockRadixSort<u32, kResidentThreads, kResidentItems>;

// Sorts the positions in shared memory, and then sums runs level by level, each into its first
// place.
template <class T>
JK_DEVICE void sum_by_sorting(const Column<T>& column) {
  using Acc = typename Sum<T>::Acc;
  u32 items[kResidentItems];  // A segment and a position, 16 bits each.
  column.load_keys(threadIdx.x * kResidentItems, 1, items);
  JK_UNROLL
  for (int u = 0; u < kResidentItems; ++u)
    items[u] = items[u] << 16 | (threadIdx.x * kResidentItems + u);
  BlockSort(*reinterpret_cast<BlockSort::TempStorage*>(memory))
      .SortBlockedToStriped(items, 16, 48 - __clz(column.segments));
  __syncthreads();

  Acc* values = reinterpret_cast<Acc*>(memory);
  u16 *keys = reinterpret_cast<u16*>(values + kOrderedPositions),
      *firsts = keys + kOrderedPositions;
  JK_UNROLL
  for (int u = 0; u < kResidentItems; ++u) {
    keys[threadIdx.x + u * kResidentThreads] = items[u] >> 16;
    values[threadIdx.x + u * kResidentThreads] = widen(column.update(u16(items[u])));
  }
  for (u32 key = threadIdx.x; key < column.segments; key += kResidentThreads)
    firsts[key] = kOrderedPositions;
  __syncthreads();
  for (u32 p = threadIdx.x; p < column.positions; p += kResidentThreads) {
    if (keys[p] != column.segments && (p == 0 || keys[p - 1] != keys[p])) firsts[keys[p]] = p;
  }
  for (u32 step = 1; step < column.positions; step *= kRun) {
    __syncthreads();
    // Each thread first finds all its runs, so that the lanes of a warp then sum theirs together.
    u32 starts = 0, mine = threadIdx.x * kResidentItems;
    JK_UNROLL
    for (int u = 0; u < kResidentItems; ++u) {
      u32 p = mine + u, key = keys[p];
      bool more = p + step < column.positions && key != column.segments && keys[p + step] == key;
      starts |= u32(more && ((p - firsts[key]) & (step * kRun - 1)) == 0) << u;
    }
    for (; starts != 0; starts &= starts - 1) {
      u32 p = mine + __ffs(starts) - 1, key = keys[p],
          stop = lesser(p + step * kRun, column.positions);
      Acc sum = values[p];
      for (u32 q = p + step; q < stop && keys[q] == key; q += step) sum += values[q];
      values[p] = sum;
    }
  }
  __syncthreads();
  column.rewrite([&](u32 key, T cell) {
    return firsts[key] == kOrderedPositions ? cell
                                            : Sum<T>().store(widen(cell) + values[firsts[key]]);
  });
}

template <class T>
__global__ __launch_bounds__(kResidentThreads,
                             2) void sum_resident(const __grid_constant__ Job job) {
  Column<T> column(job);
  bool crowded = column.positions > column.segments * kResidentCrowd;
  if (crowded || !sum_in_lists(column)) sum_by_sorting(column);
}

}  // namespace jaxkern::cuda::resident
