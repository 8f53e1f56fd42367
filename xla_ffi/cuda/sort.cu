// A least-significant-digit radix sort over just the bits that the keys need, in one launch.
//
// In every pass each block counts the digits of a contiguous chunk of tiles, the blocks scan those
// counts together, and then they move the tiles. Neighbouring tiles move at the same time, so that
// their short runs of output merge in L2 before they reach memory.
#include <cooperative_groups.h>

#include "core/pieces.h"
#include "cuda/sort.h"
#include "cuda/sort_tile.cuh"

namespace jaxkern::cuda {
namespace radix {
namespace {

constexpr int kMaxPasses = 4;
constexpr int kScanRows = 20;  // Blocks whose counts one thread adds up.
constexpr int kMaxBlocks = kWarps * kScanRows;

struct Job {
  Arrays arrays;
  Pass pass[kMaxPasses];
  int passes;
  u32 total, chunk, tile;
  u32 *counts, *totals;  // [blocks, bins] and [bins]
  u32* in_chunk;         // [tiles, bins]: the counts of earlier tiles in the same chunk.

  Indices ids;
  Divider positions, shared;
  u32 segments;
  uint2* made_pairs;  // Null if the ids are the keys.
  // Instead of those in `arrays`, if the bins of a single pass are the segments.
  u32 *firsts, *ends;
  u32* plan;
  const u32* only_if;
};

JK_DEVICE void sync_grid() {
  gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
}

JK_DEVICE void make_pairs(const Job& job, u32 begin, u32 end) {
#pragma unroll 4
  for (u32 i = begin + threadIdx.x; i < end; i += kSortThreads) {
    Division d = job.positions(i);
    u64 id = job.ids[i], segment = id * job.shared.divisor() + job.shared(d.remainder).remainder;
    job.made_pairs[i] = {
        u32(d.quotient * (job.segments + 1) + (job.ids.valid(id) ? segment : job.segments)),
        job.arrays.values ? job.arrays.values[i] : u32(d.remainder)};
  }
  __syncthreads();
}

// Tiles start at multiples of 32 items, and the buffers are aligned.
JK_DEVICE void count_digits(const Job& job, const Pass& pass, Shared& shared, u32 begin, u32 end) {
  constexpr int kVectors = kSortItems / 4;
  for (u32 bin = threadIdx.x; bin < pass.bins; bin += kSortThreads) shared.per_bin[bin] = 0;
  u32 limit = pass.from ? ~0u : job.arrays.padding, per_vector = pass.from ? 2 : 4;
  auto count = [&](u32 key) { atomicAdd(&shared.per_bin[pass.digit(lesser(key, limit))], 1); };
  auto save = [&](u32* counts) {
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < pass.bins; bin += kSortThreads)
      counts[bin] = shared.per_bin[bin];
  };
  for (u32 at = begin; at < end; at += job.tile) {
    u32 items = lesser(job.tile, end - at), vectors = items / per_vector;
    const void* from = pass.from ? static_cast<const void*>(pass.from + at) : job.arrays.ids + at;
    if (at != begin) save(job.in_chunk + u64(at / job.tile) * pass.bins);
    __syncthreads();
    for (u32 first = threadIdx.x; first < vectors; first += kVectors * kSortThreads) {
      uint4 v[kVectors];
      JK_UNROLL
      for (int u = 0; u < kVectors; ++u) {
        v[u] = static_cast<const uint4*>(from)[lesser(first + u * kSortThreads, vectors - 1)];
      }
      JK_UNROLL
      for (int u = 0; u < kVectors; ++u) {
        if (first + u * kSortThreads >= vectors) break;
        count(v[u].x), count(v[u].z);
        if (!pass.from) count(v[u].y), count(v[u].w);
      }
    }
    if (u32 i = vectors * per_vector + threadIdx.x; i < items) {
      count(pass.from ? pass.from[at + i].x : job.arrays.ids[at + i]);
    }
  }
  save(job.counts + blockIdx.x * pass.bins);
}

// Replaces each block's counts with those of all earlier blocks. A block scans 32 bins at a time.
JK_DEVICE void scan_counts(const Job& job, const Pass& pass, Shared& shared) {
  u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  u32 rows = (gridDim.x + kWarps - 1) / kWarps, first = warp * rows;
  for (u32 start = blockIdx.x * kWarp; start < pass.bins; start += gridDim.x * kWarp) {
    u32 bin = start + lane,
        mine = bin < pass.bins && first < gridDim.x ? lesser(rows, gridDim.x - first) : 0;
    u32 counts[kScanRows], sum = 0;
    u32* column = job.counts + first * pass.bins + bin;
    JK_UNROLL
    for (u32 r = 0; r < kScanRows; ++r) counts[r] = r < mine ? column[r * pass.bins] : 0;
    JK_UNROLL
    for (u32 r = 0; r < kScanRows; ++r) sum += counts[r];
    shared.per_bin[threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (u32 w = 0; w < warp; ++w) sum += shared.per_bin[w * kWarp + lane];
    JK_UNROLL
    for (u32 r = 0; r < kScanRows; sum += counts[r++]) {
      if (r < mine) column[r * pass.bins] = sum;
    }
    if (warp == kWarps - 1 && bin < pass.bins) job.totals[bin] = sum;
    __syncthreads();
  }
}

JK_DEVICE uint4 operator+(uint4 a, uint4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

JK_DEVICE uint4 my_bins(const u32* counts, u64 row, const Pass& pass) {
  bool active = threadIdx.x * kBinsPerThread < pass.bins;
  return active ? reinterpret_cast<const uint4*>(counts + row * pass.bins)[threadIdx.x] : uint4{};
}

JK_DEVICE uint4 starts_of_bins(Shared& shared, uint4 totals) {
  u32 x = exclusive_sum(shared, totals.x + totals.y + totals.z + totals.w);
  u32 y = x + totals.x, z = y + totals.y;
  return {x, y, z, z + totals.z};
}

JK_DEVICE void write_ranges(const Job& job, uint4 firsts, uint4 counts) {
  auto first = bit_cast<Vector<u32, 4>>(firsts), count = bit_cast<Vector<u32, 4>>(counts);
  JK_UNROLL
  for (u32 i = 0, key = threadIdx.x * kBinsPerThread; i < kBinsPerThread; ++i, ++key) {
    if (key < job.segments)
      job.firsts[key] = first.at[i], job.ends[key] = first.at[i] + count.at[i];
  }
}

template <int kBits>
JK_DEVICE void run_pass(const Job& job, const Pass& pass, Shared& shared, u32 begin, u32 end) {
  // A lone tile is its own count. A few blocks each add up all the counts, rather than wait for a
  // scan.
  bool only_tile = job.total <= job.tile, few = gridDim.x <= kScanRows && job.chunk == job.tile;
  uint4* starts = reinterpret_cast<uint4*>(shared.starts) + threadIdx.x;
  bool owner = threadIdx.x < kMaxBins / kBinsPerThread;
  if (!only_tile) {
    count_digits(job, pass, shared, begin, end);
    sync_grid();
    uint4 totals{}, earlier{};
    if (few) {
#pragma unroll 4
      for (u32 block = 0; block < gridDim.x; ++block) {
        if (block == blockIdx.x) earlier = totals;
        totals = totals + my_bins(job.counts, block, pass);
      }
    } else {
      scan_counts(job, pass, shared);
      sync_grid();
      totals = my_bins(job.totals, 0, pass);
    }
    uint4 firsts = starts_of_bins(shared, totals);
    if (job.firsts && blockIdx.x == 0) write_ranges(job, firsts, totals);
    earlier = earlier + firsts;
    if (owner) *starts = earlier;
  }
  for (u64 tile = blockIdx.x; tile * job.tile < job.total; tile += gridDim.x) {
    u32 at = tile * job.tile;
    if (!only_tile && owner) {
      uint4 next = *starts;
      if (!few) next = next + my_bins(job.counts, at / job.chunk, pass);
      if (at % job.chunk != 0) next = next + my_bins(job.in_chunk, tile, pass);
      reinterpret_cast<uint4*>(shared.per_bin)[threadIdx.x] = next;
    }
    move_tile<kBits>(job.arrays, pass, shared, at, lesser(job.tile, job.total - at), only_tile);
  }
}

// A binary search per segment. Several advance together, since each is a chain of loads.
JK_DEVICE void write_plan(const Job& job, u32 begin, u32 end) {
  constexpr int kCount = 2;
  u64 positions = job.positions.divisor(), stride = positions + job.segments + 1;
  u64 total = u64(job.arrays.batch) * (job.segments + 1), threads = u64(gridDim.x) * kSortThreads;
  const u32* keys = job.arrays.keys;
  for (u64 first = thread_index(); first < total; first += kCount * threads) {
    u32 key[kCount], low[kCount] = {};
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) key[u] = lesser(first + u * threads, total - 1);
    for (u32 left = job.total; left > 1; left -= left / 2) {
      JK_UNROLL
      for (int u = 0; u < kCount; ++u)
        low[u] += keys[low[u] + left / 2 - 1] < key[u] ? left / 2 : 0;
    }
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      Division d = job.arrays.keys_per_entry(key[u]);
      u32 offset = low[u] + (keys[low[u]] < key[u]) - d.quotient * positions;
      if (first + u * threads < total)
        job.plan[d.quotient * stride + positions + d.remainder] = offset;
    }
  }
  for (u32 i = begin + threadIdx.x; job.plan != job.arrays.payload && i < end; i += kSortThreads) {
    Division d = job.positions(i);
    job.plan[d.quotient * stride + d.remainder] = job.arrays.payload[i];
  }
}

// No digit has more than kBits.
template <int kBits>
__global__ __launch_bounds__(kSortThreads, 1) void radix_sort(const __grid_constant__ Job job) {
  __shared__ Shared shared;
  if (job.only_if && *job.only_if == 0) return;
  // With far more segments than ids, later blocks have no chunk and only help with the segments.
  u32 begin = lesser(blockIdx.x * job.chunk, job.total), end = lesser(begin + job.chunk, job.total);
  if (job.arrays.firsts) {
    u64 ranges = u64(job.arrays.batch) * job.segments;
    for (u64 i = thread_index(); i < ranges; i += u64(gridDim.x) * kSortThreads)
      job.arrays.firsts[i] = ~0u, job.arrays.ends[i] = 0;
    if (job.passes == 1 && job.total <= job.tile) sync_grid();  // Otherwise one comes in time.
  }
  if (job.made_pairs) make_pairs(job, begin, end);
  for (int i = 0; i < job.passes; ++i) {
    if (i != 0) sync_grid();
    run_pass<kBits>(job, job.pass[i], shared, begin, end);
  }
  if (!job.plan) return;
  sync_grid();
  write_plan(job, begin, end);
}

// Splits the keys into the fewest digits whose counters fit `tile_bytes`. Returns the most bins.
u32 choose_passes(Job& job, u64 top_key, u64 tile_bytes) {
  for (job.passes = 1; job.passes <= kMaxPasses; ++job.passes) {
    int bits = lesser(bit_width(top_key) / job.passes, kSortDigitBits), last = job.passes - 1;
    u64 top_bins = round_up((top_key >> (bits * last)) + 1, kBinsPerThread);
    u64 bins = greater(top_bins, last == 0 ? 0 : u64{1} << bits);
    if (bins > kMaxBins || kWarps * bins * sizeof(u16) > tile_bytes) continue;
    for (int i = 0; i < last; ++i)
      job.pass[i] = {nullptr, nullptr, i * bits, (1u << bits) - 1, 1u << bits};
    job.pass[last] = {nullptr, nullptr, last * bits, ~0u, u32(top_bins)};
    return bins;
  }
  reject("this GPU has too little shared memory to sort");
}

// The last pass writes into one buffer as two arrays, so the passes alternate backwards from it.
// Takes the results from `results`, and returns what is left beyond the other buffer.
Scratch assign_buffers(Job& job, const SortRequest& r, Scratch& results) {
  bool ids_are_keys = r.batch == 1 && r.shared == 1 && !r.ids.wide && r.ids.origin == 0 &&
                      r.ids.bound == r.segments && common_word(r.ids.data) == 16;
  u32* firsts = results.take<u32>(r.want_ranges ? r.batch * r.segments : 0);
  u32* ends = results.take<u32>(r.want_ranges ? r.batch * r.segments : 0);
  uint2* buffers[2] = {results.take<uint2>(job.total)};
  Scratch rest = results;
  buffers[1] = rest.take<uint2>(job.total);
  job.made_pairs = ids_are_keys ? nullptr : buffers[job.passes % 2];
  job.pass[0].from = job.made_pairs;
  for (int i = 1; i < job.passes; ++i)
    job.pass[i].from = job.pass[i - 1].to = buffers[(job.passes - i) % 2];
  u32* keys = reinterpret_cast<u32*>(buffers[0]);
  job.arrays = {static_cast<const u32*>(r.ids.data),
                r.values,
                u32(r.segments),
                keys,
                r.plan && r.batch == 1 ? r.plan : keys + job.total,
                firsts,
                ends,
                Divider(r.segments + 1),
                u32(r.batch),
                u32(r.positions)};
  job.plan = r.plan;
  return rest;
}

}  // namespace
}  // namespace radix

Sorted sort(Stream stream, const SortRequest& r, Scratch& results) {
  using namespace radix;
  Job job{};
  job.total = r.batch * r.positions;
  job.ids = r.ids;
  job.only_if = r.only_if;
  job.positions = Divider(r.positions);
  job.shared = Divider(r.shared);
  job.segments = r.segments;

  constexpr u64 kTileUnit = kSortThreads * kStepGroup;
  u64 tile_bytes = lesser<u64>(
      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - sizeof(Shared) - 1024,
      greater(kSortThreads * kSortItems * sizeof(uint2), kWarps * kMaxBins * sizeof(u16)));
  // A whole tile, so that it has several items per bin and their counts fit the scratch.
  tile_bytes -= tile_bytes % (kTileUnit * sizeof(uint2));
  u64 top_key = r.batch * (r.segments + 1) - 1, bins = choose_passes(job, top_key, tile_bytes);
  Scratch scratch = assign_buffers(job, r, results);
  job.totals = scratch.take<u32>(bins);
  auto* kernel = bins <= 256 ? radix_sort<8> : bins <= 1024 ? radix_sort<10> : radix_sort<11>;

  // All blocks wait for each other, so all must be resident.
  int resident;
  allow_shared_memory(reinterpret_cast<void*>(kernel));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kSortThreads, tile_bytes));
  u64 work = greater<u64>(job.total, r.plan || r.want_ranges ? top_key / 4 : 0);
  u64 blocks = work <= kSortOneBlock ? 1 : ceil_div(work, kTileUnit);
  // Half of what is left is enough for the counts by chunk, and the other half for those by tile.
  blocks = lesser(lesser<u64>(blocks, kMaxBlocks),
                  lesser(resident * multiprocessors(), scratch.room<u32>() / 2 / bins));
  blocks = greater(blocks, u64{1});
  u64 share = ceil_div(job.total, blocks);
  u64 tiles = ceil_div(share, lesser<u64>(tile_bytes / sizeof(uint2), kSortThreads * kSortItems));
  job.tile = round_up(ceil_div(share, tiles), kWarp);
  job.chunk = tiles * job.tile;
  const Sorted sorted{job.arrays.keys, job.arrays.payload, job.arrays.firsts, job.arrays.ends};
  if (job.passes == 1 && r.batch == 1 && job.total > job.tile) {
    std::swap(job.firsts, job.arrays.firsts), std::swap(job.ends, job.arrays.ends);
  }
  job.counts = scratch.take<u32>(blocks * bins);
  job.in_chunk = scratch.take<u32>(tiles == 1 ? 0 : ceil_div(job.total, job.tile) * bins);

  void* arguments[] = {&job};
  check(cudaLaunchCooperativeKernel(
      reinterpret_cast<void*>(kernel), blocks, kSortThreads, arguments,
      greater(round_up(job.tile, kTileUnit) * sizeof(uint2), kWarps * bins * sizeof(u16)), stream));
  return sorted;
}

void run(Stream stream, const GroupCall& call) {
  u64 stride = call.positions + call.segments + 1;
  if (call.positions == 0)
    return run(stream, FillCall{4, 1, call.batch * stride, nullptr, call.plan});
  u64 most = batches_per_sort(call.positions, call.segments);
  for (u64 b = 0; b < call.batch; b += most) {
    Scratch scratch = call.scratch;
    sort(stream,
         {call.ids.from(b * call.positions), lesser(most, call.batch - b), call.positions, 1,
          call.segments, nullptr, false, call.plan + b * stride, nullptr},
         scratch);
  }
}

}  // namespace jaxkern::cuda
