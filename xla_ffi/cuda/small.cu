// Ordered sums of small inputs, in one launch.
//
// Segment `key` belongs to the blocks of part key % parts. Each block reads all the ids, sorts its
// own positions in shared memory, and sums their rows, so no block waits for another.
#include <cub/block/block_scan.cuh>

#include "core/runs.h"
#include "cuda/columns.cuh"
#include "cuda/segments.cuh"

namespace jaxkern::cuda {
namespace {

constexpr int kWarps = kSmallThreads / kWarp;
constexpr u32 kMostPositions = kSmallThreads * 32;  // A thread notes its own in the bits of a word.
constexpr u32 kMostLocals = kSmallThreads;          // Segments per block.
constexpr u32 kNone = ~0u;
static_assert(kMostPositions < 1 << 16 && kMostPositions < kRun * kRun * kRun);

struct Job {
  ScatterCall call;
  Divider outer, shared, lanes_per_head;
  u32 positions, segments, parts, reciprocal;
  u32 lanes, width;  // Threads per row, and per slab of it.
};

struct Shared {
  union {
    u16 counters[kWarps][kMostLocals];
    uint4 totals[2 * kSmallThreads];
  };
  u16 offsets[kMostLocals + 1];
  u16 long_ones[kMostPositions / kRun];  // The segments of more than one run.
  u32 long_count;
  cub::BlockScan<u32, kSmallThreads, cub::BLOCK_SCAN_WARP_SCANS>::TempStorage scan;
};

// The row of the updates at each sorted position, followed by the positions themselves.
extern __shared__ u32 sorted_rows[];

JK_DEVICE u16* sorted_positions(const Job& job) {
  return reinterpret_cast<u16*>(sorted_rows + job.positions);
}

// The number of a position's segment within this block, or kNone.
JK_DEVICE u32 local_key(const Job& job, u64 id, u32 p) {
  u32 key = id, shared = job.shared.divisor();
  if (shared != 1) key = key * shared + job.shared(p).remainder;
  u32 local = u64(key) * job.reciprocal >> 31;
  return job.call.indices.valid(id) && key - local * job.parts == blockIdx.x ? local : kNone;
}

// A stable counting sort, in which each warp takes a contiguous share of the positions.
JK_DEVICE void sort_positions(const Job& job, Shared& shared, u32 locals) {
  constexpr int kCount = 8;
  const Indices ids = job.call.indices.from(job.outer(blockIdx.z).quotient * job.positions);
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const u32 steps = (job.positions + kSmallThreads - 1) / kSmallThreads;
  const u32 first = warp * steps * kWarp + lane;
  u16* counters = shared.counters[warp];
  for (u32 i = lane; i < locals + locals % 2; i += kWarp) counters[i] = 0;
  if (threadIdx.x == 0) shared.long_count = 0;
  __syncwarp();
  u32 mine = 0;
  for (u32 step = 0; step < steps; step += kCount) {
    u64 id[kCount];
    JK_UNROLL
    for (int u = 0; u < kCount; ++u)
      id[u] = ids[lesser(first + (step + u) * kWarp, job.positions - 1)];
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      u32 p = first + (step + u) * kWarp, local = local_key(job, id[u], p);
      if (local == kNone || step + u >= steps || p >= job.positions) continue;
      atomicAdd(reinterpret_cast<u32*>(counters) + local / 2, 1u << (local % 2 * 16));
      mine |= 1u << (step + u);
    }
  }
  __syncthreads();

  u32 count = 0, start, counts[kWarps];
  JK_UNROLL
  for (int w = 0; w < kWarps; ++w) {
    count += counts[w] = threadIdx.x < locals ? shared.counters[w][threadIdx.x] : 0;
  }
  cub::BlockScan<u32, kSmallThreads, cub::BLOCK_SCAN_WARP_SCANS>(shared.scan)
      .ExclusiveSum(count, start);
  if (threadIdx.x == 0) shared.offsets[0] = 0;
  if (count > kRun) shared.long_ones[atomicAdd(&shared.long_count, 1)] = threadIdx.x;
  if (threadIdx.x < locals) {
    JK_UNROLL
    for (int w = 0; w < kWarps; start += counts[w++]) shared.counters[w][threadIdx.x] = start;
    shared.offsets[threadIdx.x + 1] = start;
  }
  __syncthreads();

  u32 busy = mine;
  JK_UNROLL
  for (int step = 1; step < kWarp; step *= 2) busy |= __shfl_xor_sync(kAllLanes, busy, step);
  for (; busy != 0; busy &= busy - 1) {
    u32 step = __ffs(busy) - 1, p = first + step * kWarp;
    u32 local = mine >> step & 1 ? local_key(job, ids[p], p) : kNone;
    u32 peers = __match_any_sync(kAllLanes, local), place = __popc(peers & ((1u << lane) - 1));
    if (local != kNone) sorted_positions(job)[place += counters[local]] = p;
    __syncwarp();
    if (local != kNone && peers >> lane == 1) counters[local] = place + 1;
    __syncwarp();
  }
  __syncthreads();
}

JK_DEVICE void find_rows(const Job& job, u32 count) {
  Indices sources = job.call.sources.rows.from(u64(blockIdx.z) * job.positions);
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += kSmallThreads) {
    u32 p = sorted_positions(job)[i];
    u32 row = job.call.fused() ? static_cast<const u32*>(sources.data)[p] : p;
    sorted_rows[i] = !job.call.fused() || sources.valid(row) ? row : kNone;
  }
  __syncthreads();
}

// Without weights every row is multiplied by one, which changes no bit.
template <class Mine>
JK_DEVICE Mine sum_run(const Job& job, u32 lane, u32 start, u32 end) {
  using Row = typename Mine::Row;
  using Acc = typename Mine::Acc;
  constexpr int kCount = kSmallRowsInFlight;
  const ScatterCall& call = job.call;
  const Reader<Mine> reader(call, u64(blockIdx.z) * job.positions, lane, job.lanes,
                            job.lanes_per_head);
  const bool weighted = call.terms == Terms::kWeighted;
  Mine mine;
  for (; start < end; start += kCount) {
    u32 row[kCount];
    Row values[kCount];
    Acc weight[kCount];
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      u32 i = lesser(start + u, end - 1);
      row[u] = start + u < end ? sorted_rows[i] : kNone;
      values[u] = load_word_if<Row>(row[u] != kNone, reader.rows + u64(row[u]) * job.lanes);
      weight[u] = reader.weight_if(weighted, sorted_positions(job)[i]);
    }
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      if (row[u] != kNone) mine.add_row(values[u], weighted ? weight[u] : Acc(1));
    }
  }
  return mine;
}

// The grid is parts, by slabs of columns, by planes.
template <class T, int kCount>
__global__ __launch_bounds__(kSmallThreads, 1) void sum_small(const __grid_constant__ Job job) {
  using Mine = Columns<Sum<T>, kCount>;
  __shared__ Shared shared;
  const ScatterCall& call = job.call;
  const T initial = call.initial<T>();
  const u32 locals = (job.segments - blockIdx.x + job.parts - 1) / job.parts;
  sort_positions(job, shared, locals);
  find_rows(job, shared.offsets[locals]);

  const u32 group = threadIdx.x / job.width, groups = kSmallThreads / job.width;
  const u32 lane = blockIdx.y * job.width + threadIdx.x % job.width;
  const bool active = group < groups && lane < job.lanes;
  auto cell = [&](u32 local) {
    u64 row = blockIdx.z * call.plane_rows + local * job.parts + blockIdx.x;
    return static_cast<typename Mine::Cell*>(call.out) + row * job.lanes + lane;
  };
  for (u32 local = group; active && local < locals; local += groups) {
    u32 first = shared.offsets[local], end = shared.offsets[local + 1];
    if (end - first > kRun || (first == end && !call.fresh)) continue;
    if (!call.fresh) prefetch_to_l2(cell(local));
    sum_run<Mine>(job, lane, first, end).finish(cell(local), call.fresh, initial);
  }

  // The groups share the runs of a long segment, and the first adds up their totals.
  auto* totals = reinterpret_cast<typename Mine::Total*>(shared.totals) + threadIdx.x;
  for (u32 i = 0; i < shared.long_count; ++i) {
    u32 local = shared.long_ones[i], first = shared.offsets[local], end = shared.offsets[local + 1];
    u32 runs = (end - first + kRun - 1) / kRun;
    Mine span, whole;
    for (u32 done = 0; done < runs; done += groups) {
      u32 start = first + (done + groups - 1 - group) * kRun;
      if (active && start < end)
        *totals = sum_run<Mine>(job, lane, start, lesser(start + kRun, end)).total();
      __syncthreads();
      for (u32 run = done; active && group == 0 && run < lesser(done + groups, runs); ++run) {
        span.add_total(totals[(done + groups - 1 - run) * job.width]);
        if ((run + 1) % kRun != 0 && run + 1 != runs) continue;
        whole.add_total(span.total());
        span.clear();
      }
      __syncthreads();
    }
    if (active && group == 0) whole.finish(cell(local), call.fresh, initial);
  }
}

}  // namespace

bool try_sum_in_one_launch(Stream stream, const ScatterCall& call) {
  const Extents& e = call.extents;
  if (!call.is_float_sum() || e.positions() > kMostPositions || e.count == 0) return false;
  if (e.planes() * e.positions() * call.row_bytes() > kSmallBytes) return false;
  if (e.positions() > kSmallMeanSegment * e.segments()) return false;
  bool vectors = has_vector_rows(call);
  u64 lanes = vectors ? call.row_bytes() / 16 : e.row;
  u64 slabs = ceil_div(lanes, kSmallSlabLanes), copies = slabs * e.planes(),
      sms = multiprocessors();
  u64 parts = clamp(sms / copies, ceil_div(e.segments(), kMostLocals), e.segments());
  u64 bytes = e.positions() * (sizeof(u32) + sizeof(u16));
  if (parts * copies > kSmallBlocksPerSm * sms ||
      bytes + sizeof(Shared) > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
    return false;
  }
  // The reciprocal divides exactly while key * parts < 2^31.
  if (e.segments() * parts >= u64{1} << 31) return false;
  Job job{call,
          Divider(e.outer),
          Divider(e.shared),
          Divider(lanes / call.sources.heads),
          u32(e.positions()),
          u32(e.segments()),
          u32(parts),
          u32(ceil_div(u64{1} << 31, parts)),
          u32(lanes),
          u32(ceil_div(lanes, slabs))};
  with_float(call.element, [&](auto tag) {
    using T = typename decltype(tag)::type;
    launch_blocks(stream, vectors ? sum_small<T, 16 / sizeof(T)> : sum_small<T, 1>,
                  dim3(parts, slabs, e.planes()), kSmallThreads, bytes, job);
  });
  return true;
}

}  // namespace jaxkern::cuda
