// The first kernel of buckets.cu, which orders each tile of the input by bucket.
#pragma once

#include <cuda_pipeline.h>

#include <cub/block/block_scan.cuh>

#include "cuda/device.cuh"

namespace jaxkern::cuda::buckets {

constexpr int kWarps = kThreads / kWarp;
constexpr u32 kBinsPerThread = 8, kBins = kThreads * kBinsPerThread;  // As 16-bit counters.
constexpr u32 kCounterBytes = kWarps * kBins * sizeof(u16);
constexpr u32 kUneven = ~0u;
constexpr int kLocalBits = 10;  // Of key / kBuckets.
static_assert(kBuckets < kBins);

extern __shared__ uint4 memory[];

template <class T, int kWidth>
struct alignas(sizeof(T) * (kWidth + 1) & -(sizeof(T) * (kWidth + 1))) Item {
  T row[kWidth];
  u16 local;
};

JK_INLINE constexpr u32 items_per_thread(u32 row_bytes) {
  return lesser<u32>(kBucketTileBytes / kThreads / row_bytes, 32);
}

struct Job {
  ScatterCall call;
  RowMap map;
  u32 rows, keys;  // Over all planes.
  u32 tile, tiles;
  u32 locals, levels;  // Keys per bucket, and levels of run totals that a key may need.
  u32* uneven;
  void* items;
  u16* starts;  // [kThreads, tiles, kBinsPerThread]: where each bucket starts in each tile.
};

// Turns each warp's counts into the places of its first items, and returns the tile's count or
// kUneven.
JK_DEVICE u32 place_buckets(const Job& job) {
  using BlockScan = cub::BlockScan<u32, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Pairs = Vector<u32, kBinsPerThread / 2>;
  __shared__ BlockScan::TempStorage scan;
  Pairs* counters = reinterpret_cast<Pairs*>(memory) + threadIdx.x;
  Pairs earlier[kWarps], counts{}, starts;
  JK_UNROLL
  for (int w = 0; w < kWarps; ++w) {
    Pairs here = counters[w * kThreads];
    earlier[w] = counts;
    JK_UNROLL
    for (int i = 0; i < kBinsPerThread / 2; ++i) counts.at[i] += here.at[i];
  }
  u32 sum = 0, most = 0, total;
  JK_UNROLL
  for (int i = 0; i < kBinsPerThread / 2; ++i) {
    u32 low = counts.at[i] & 0xffff, high = counts.at[i] >> 16;
    starts.at[i] = sum | (sum + low) << 16;
    sum += low + high;
    most = greater(most, greater(low, high));
  }
  if (__syncthreads_or(most > kMostPerBucket)) return kUneven;
  BlockScan(scan).ExclusiveSum(sum, sum, total);
  JK_UNROLL
  for (int i = 0; i < kBinsPerThread / 2; ++i) starts.at[i] += sum * 0x10001;
  reinterpret_cast<Pairs*>(job.starts)[u64(threadIdx.x) * job.tiles + blockIdx.x] = starts;
  JK_UNROLL
  for (int w = 0; w < kWarps; ++w) {
    JK_UNROLL
    for (int i = 0; i < kBinsPerThread / 2; ++i) earlier[w].at[i] += starts.at[i];
    counters[w * kThreads] = earlier[w];
  }
  return total;
}

// Row `first + u * 32` of the updates goes to row keys[u] of the result, or past it for padding.
template <int kItems>
JK_DEVICE void load_keys(const Job& job, u32 first, u32 (&keys)[kItems]) {
  const Indices& ids = job.call.indices;
  if (job.map.is_flat() && !ids.wide) {
    const u32* from = static_cast<const u32*>(ids.data) + first;
    int left = job.rows - first;
    JK_UNROLL
    for (int u = 0; u < kItems; ++u) keys[u] = u * kWarp < left ? __ldcs(from + u * kWarp) : ~0u;
    return;
  }
  JK_UNROLL
  for (int u = 0; u < kItems; ++u) {
    RowMap::Place place = job.map.place(lesser(first + u * kWarp, job.rows - 1));
    u64 id = ids[place.entry];
    keys[u] = first + u * kWarp < job.rows && ids.valid(id) ? job.map.row(place, id) : ~0u;
  }
}

// Each warp takes a contiguous share of the tile, and ranks it with atomics. Those keep position
// order only if the lanes of a warp take their turns from the lowest up. CUDA does not promise
// that, so the result is checked, and a wrong one counts as uneven.
template <class Word, int kWidth, u32 kItems = items_per_thread(sizeof(Word) * kWidth)>
__global__ __launch_bounds__(kThreads, sizeof(Word) * kWidth <= 4
                                           ? 3
                                           : 2) void order_tiles(const __grid_constant__ Job job) {
  constexpr u32 kTile = kItems * kThreads, kPerVector = 16 / sizeof(Word);
  constexpr int kBucketBits = 11, kPositionBits = 13;
  static_assert(kBins <= 1 << kBucketBits && kTile <= 1 << kPositionBits &&
                kTile * sizeof(u32) <= kCounterBytes);
  if (__syncthreads_or(threadIdx.x == 0 && __ldcg(job.uneven))) return;
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const u32 begin = blockIdx.x * kTile, mine = warp * kItems * kWarp + lane;
  u32 items[kItems];  // A key, then a rank, a local key and a bucket, then a place and a local key.
  load_keys(job, begin + mine, items);

  Word* rows = reinterpret_cast<Word*>(memory + kCounterBytes / 16);
  const Word* from = static_cast<const Word*>(job.call.updates) + u64(begin) * kWidth;
  const u32 words = lesser(kTile, job.rows - begin) * kWidth, whole = words - words % kPerVector;
  for (u32 i = threadIdx.x * kPerVector; i < whole; i += kThreads * kPerVector) {
    __pipeline_memcpy_async(rows + i, from + i, 16);
  }
  __pipeline_commit();
  if (u32 i = whole + threadIdx.x; i < words) rows[i] = from[i];

  u16* counters = reinterpret_cast<u16*>(memory) + warp * kBins;
  for (u32 i = lane; i < kBins / 8; i += kWarp) reinterpret_cast<uint4*>(counters)[i] = {};
  __syncwarp();
  const bool repeats = __shfl_xor_sync(kAllLanes, items[0], 1) == items[0] && items[0] < job.keys;
  JK_UNROLL
  for (int u = 0; u < kItems; ++u) {
    u32 local = items[u] / kBuckets, bucket = items[u] % kBuckets, shift = bucket % 2 * 16, rank;
    bool valid = items[u] < job.keys;
    if (valid)
      rank = atomicAdd(reinterpret_cast<u32*>(counters) + bucket / 2, 1u << shift) >> shift;
    items[u] = valid ? (u32(u16(rank)) << kLocalBits | local) << kBucketBits | bucket : ~0u;
  }
  // Neighbours with the same key would be added one at a time.
  const u32 count = __syncthreads_count(repeats) > kThreads / 4 ? kUneven : place_buckets(job);
  if (count == kUneven) {
    if (threadIdx.x == 0) *job.uneven = 1;
    return __pipeline_wait_prior(0);
  }
  __syncthreads();
  JK_UNROLL
  for (int u = 0; u < kItems; ++u) {
    if (items[u] == ~0u) continue;
    u32 rank = items[u] >> (kLocalBits + kBucketBits), place = counters[items[u] % kBins] + rank;
    u32 local = items[u] >> kBucketBits & ((1u << kLocalBits) - 1);
    items[u] = place << 16 | u32(rank != 0) << kLocalBits | local;
  }
  __syncthreads();
  // An entry is a position, whether the entry before is of the same warp and bucket, and a local
  // key.
  u32* entries = reinterpret_cast<u32*>(memory);
  JK_UNROLL
  for (int u = 0; u < kItems; ++u) {
    if (items[u] != ~0u) entries[items[u] >> 16] = (mine + u * kWarp) << 16 | u16(items[u]);
  }
  __pipeline_wait_prior(0);
  __syncthreads();

  auto* to = static_cast<Item<Word, kWidth>*>(job.items) + begin;
  bool disordered = false;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += kThreads) {
    u32 entry = entries[i];
    if (entry >> kLocalBits & 1) disordered |= entries[i - 1] > entry;
    Item<Word, kWidth> item;
    JK_UNROLL
    for (int c = 0; c < kWidth; ++c) item.row[c] = rows[(entry >> 16) * kWidth + c];
    item.local = entry & ((1u << kLocalBits) - 1);
    store_words(to + i, item);
  }
  if (disordered) *job.uneven = 1;
}

}  // namespace jaxkern::cuda::buckets
