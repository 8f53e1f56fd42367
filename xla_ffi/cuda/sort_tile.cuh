// One tile of one radix pass: a block reorders it by digit in shared memory, so that it writes
// runs.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"

namespace jaxkern::cuda::radix {

constexpr int kWarps = kSortThreads / kWarp;
constexpr int kBinsPerThread = 4;  // As 16-bit counters in one 64-bit word.
constexpr int kMaxBins = 2 << kSortDigitBits;
constexpr int kStepGroup = 4;  // A tile is a multiple of this many items per thread.
static_assert(kMaxBins <= kSortThreads * kBinsPerThread && kMaxBins >= kSortThreads &&
              kSortThreads * kSortItems < 1 << 16);

// Between passes, keys and payloads travel as pairs.
struct Pass {
  const uint2* from;  // Null to read `ids`, and `values` or the positions.
  uint2* to;          // Null to write `keys` and `payload`.
  int shift;
  u32 mask, bins;  // `bins` is a multiple of kBinsPerThread.

  JK_DEVICE u32 digit(u32 key) const { return key >> shift & mask; }
};

// What the first pass reads and the last writes.
struct Arrays {
  const u32 *ids, *values;
  u32 padding;
  u32 *keys, *payload;
  u32 *firsts, *ends;  // Null, or ranges that start out as [~0, 0).
  Divider keys_per_entry;
  u32 batch, positions;

  // Widens the range of `key` so that it has `place`, as its first or its end.
  template <bool kFirst>
  JK_DEVICE void mark(u32 key, u32 place) const {
    u32 b = batch == 1 ? 0 : keys_per_entry(key).quotient;
    if (key - b * (padding + 1) == padding) return;
    kFirst ? atomicMin(firsts + (key - b), place - b * positions)
           : atomicMax(ends + (key - b), place - b * positions);
  }
};

using BlockScan = cub::BlockScan<u32, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Shared {
  alignas(16) u32 per_bin[kMaxBins];
  alignas(16) u32 starts[kMaxBins];
  typename BlockScan::TempStorage scan;
};

// Holds the per-warp counters of a tile, and after them its reordered pairs.
extern __shared__ uint2 tile_memory[];

JK_DEVICE u32 exclusive_sum(Shared& shared, u32 value) {
  BlockScan(shared.scan).ExclusiveSum(value, value);
  return value;
}

// Counts one item per lane into a warp's counters. Returns how many of the warp's items with the
// same digit came before it.
template <int kBits>
JK_DEVICE u32 rank_in_warp(u16* counters, u32 digit, u32 lower_lanes) {
  u32 peers = lanes_with_same<kBits>(digit), before = counters[digit];
  __syncwarp();
  if ((peers & lower_lanes) == 0) counters[digit] = before + __popc(peers);
  __syncwarp();
  return before + __popc(peers & lower_lanes);
}

// Turns each warp's counts into the places of its first items in the reordered tile. Turns per_bin
// from where the tile's items of each bin go into the distance from such a place to there.
JK_DEVICE void place_bins(const Pass& pass, Shared& shared, bool only_tile) {
  u64* counters = reinterpret_cast<u64*>(tile_memory) + threadIdx.x;
  u32 words = pass.bins / kBinsPerThread;
  bool active = threadIdx.x < words;
  u64 counts = 0;
  if (active) {
#pragma unroll 4
    for (int w = 0; w < kWarps; ++w) counts += counters[w * words];
  }
  constexpr u64 kEveryField = 0x0001000100010001u;
  u64 running = counts * kEveryField;
  u64 places = (running << 16) + exclusive_sum(shared, running >> 48) * kEveryField;
  if (!active) return;
  using Bins = Vector<u32, kBinsPerThread>;
  Bins distance = reinterpret_cast<Bins*>(shared.per_bin)[threadIdx.x];
  JK_UNROLL
  for (int i = 0; i < kBinsPerThread; ++i) {
    distance.at[i] = only_tile ? 0 : distance.at[i] - u16(places >> (16 * i));
  }
  reinterpret_cast<Bins*>(shared.per_bin)[threadIdx.x] = distance;
#pragma unroll 4
  for (int w = 0; w < kWarps; ++w) {
    u64 here = counters[w * words];
    counters[w * words] = places;
    places += here;
  }
}

template <class Visit>
JK_DEVICE void for_each_step(u32 steps, Visit visit) {
  JK_UNROLL
  for (int group = 0; group < kSortItems; group += kStepGroup) {
    if (group != 0 && group >= steps) break;
    JK_UNROLL
    for (int u = group; u < group + kStepGroup; ++u) visit(u);
  }
}

// In a tile of the last pass, the items of a segment are neighbours. Most neighbours are equal, so
// a thread notes the changes among its items and then visits only those.
JK_DEVICE void mark_ranges(const Arrays& arrays, const Pass& pass, const Shared& shared,
                           u32 count) {
  static_assert(kSortItems <= 32);
  auto place = [&](u32 i) { return shared.per_bin[pass.digit(tile_memory[i].x)] + i; };
  u32 changes = 0;
#pragma unroll 4
  for (u32 i = threadIdx.x + 1, bit = 1; i < count; i += kSortThreads, bit *= 2) {
    if (tile_memory[i].x != tile_memory[i - 1].x) changes |= bit;
  }
  for (; changes != 0; changes &= changes - 1) {
    u32 i = threadIdx.x + (__ffs(changes) - 1) * kSortThreads;
    arrays.mark<false>(tile_memory[i].x, place(i) + 1);
    arrays.mark<true>(tile_memory[i + 1].x, place(i + 1));
  }
  if (threadIdx.x != 0) return;
  arrays.mark<true>(tile_memory[0].x, place(0));
  arrays.mark<false>(tile_memory[count - 1].x, place(count - 1) + 1);
}

// Moves the `count` items from `begin` on. Each warp takes a contiguous share, 32 items per step.
template <int kBits>
JK_DEVICE void move_tile(const Arrays& arrays, const Pass& pass, Shared& shared, u32 begin,
                         u32 count, bool only_tile) {
  u32 steps = round_up(count, kSortThreads * kStepGroup) / kSortThreads;
  u32 warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  u32 first = begin + warp * steps * kWarp + lane;
  int left = begin + count - first;
  u16* counters = reinterpret_cast<u16*>(tile_memory) + warp * pass.bins;

  // Lanes past the end take the last bin, where they rank behind every real item.
  u32 keys[kSortItems], places[kSortItems / 2] = {}, filler = (pass.bins - 1) << pass.shift;
  const u32* from = pass.from ? &pass.from[first].x : arrays.ids + first;
  if (pass.from) {
    for_each_step(steps, [&](int u) { keys[u] = u * kWarp < left ? from[2 * u * kWarp] : filler; });
  } else {
    for_each_step(steps, [&](int u) { keys[u] = u * kWarp < left ? from[u * kWarp] : 0; });
    for_each_step(steps, [&](int u) {
      keys[u] = u * kWarp < left ? lesser(keys[u], arrays.padding) : filler;
    });
  }
  for (u32 i = lane; i < pass.bins / kBinsPerThread; i += kWarp)
    reinterpret_cast<u64*>(counters)[i] = 0;
  __syncwarp();
  u32 lower_lanes = (1u << lane) - 1;
  for_each_step(steps, [&](int u) {
    u32 rank = rank_in_warp<kBits>(counters, pass.digit(keys[u]), lower_lanes);
    places[u / 2] += rank << (u % 2 * 16);
  });

  u32 payload[kSortItems];
  if (pass.from) {
    for_each_step(steps,
                  [&](int u) { payload[u] = u * kWarp < left ? from[2 * u * kWarp + 1] : 0; });
  } else if (arrays.values) {
    for_each_step(steps, [&](int u) {
      payload[u] = u * kWarp < left ? (arrays.values + first)[u * kWarp] : 0;
    });
  } else {
    for_each_step(steps, [&](int u) { payload[u] = first + u * kWarp; });
  }
  __syncthreads();
  place_bins(pass, shared, only_tile);
  __syncthreads();
  for_each_step(
      steps, [&](int u) { places[u / 2] += u32(counters[pass.digit(keys[u])]) << (u % 2 * 16); });
  __syncthreads();
  for_each_step(steps, [&](int u) {
    tile_memory[u16(places[u / 2] >> (u % 2 * 16))] = {keys[u], payload[u]};
  });
  __syncthreads();

  auto write = [&](auto store) {
    for (u32 first = threadIdx.x; first < count; first += kStepGroup * kSortThreads) {
      uint2 items[kStepGroup];
      u32 to[kStepGroup];
      JK_UNROLL
      for (int u = 0; u < kStepGroup; ++u) items[u] = tile_memory[first + u * kSortThreads];
      JK_UNROLL
      for (int u = 0; u < kStepGroup; ++u) to[u] = shared.per_bin[pass.digit(items[u].x)];
      JK_UNROLL
      for (u32 u = 0, i = first; u < kStepGroup; ++u, i += kSortThreads) {
        if (i < count) store(to[u] + i, items[u]);
      }
    }
  };
  if (pass.to) {
    write([&](u32 to, uint2 item) { pass.to[to] = item; });
  } else {
    write([&](u32 to, uint2 item) { arrays.keys[to] = item.x, arrays.payload[to] = item.y; });
    if (arrays.firsts) mark_ranges(arrays, pass, shared, count);
  }
  __syncthreads();
}

}  // namespace jaxkern::cuda::radix
