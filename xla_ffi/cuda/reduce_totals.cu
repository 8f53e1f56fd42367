// The second kernel of a reduction, which sums the run totals of long segments.
#include "cuda/reduce_job.cuh"

namespace jaxkern::cuda::reduction {
namespace {

// Another block may have written it during this kernel.
template <class Total>
JK_DEVICE Total load_from_l2(const Total* from) {
  using Word = RawWord<alignof(Total)>;
  Vector<Word, sizeof(Total) / sizeof(Word)> words;
  JK_UNROLL
  for (int i = 0; i < sizeof(Total) / sizeof(Word); ++i) {
    words.at[i] = __ldcg(reinterpret_cast<const Word*>(from) + i);
  }
  return bit_cast<Total>(words);
}

// Adds `head`, then rest[stride], rest[2 * stride] and so on, `count` in all.
template <class Mine, class Total>
JK_DEVICE void add_totals(Mine& mine, const Total* head, const Total* rest, u64 stride, u32 count) {
  constexpr int kBatch = kTotalBytesInFlight / greater(sizeof(Total), size_t{16});
  for (u32 i = 0; i < count; i += kBatch) {
    Total totals[kBatch];
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      u32 child = lesser(i + u, count - 1);
      totals[u] = load_from_l2(child == 0 ? head : rest + child * stride);
    }
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      Mine more = mine;
      more.add_total(totals[u]);
      mine = i + u < count ? more : mine;
    }
  }
}

// A sum replaces the first of the totals that went into it.
template <class Reducer, int kCount>
JK_DEVICE void climb(const Job& job, Reducer reducer, u64 plane, u64 lane, Lead lead) {
  using Mine = Columns<Reducer, kCount>;
  auto total_at = [&](u32 start, u32 first) {
    return job.total_row<typename Mine::Total>(plane, job.runs.of(start, first)) + lane;
  };
  u32 first = lead.range.first, start = lead.start;
  u64 end = lead.range.end;
  for (int level = 0, bits = kRunBits;; ++level, bits += kRunBits) {
    u64 span = u64{kRun} << bits;
    Mine mine(reducer);
    // Only a segment's first run can be in a late slot, so the others are evenly spaced.
    add_totals(mine, total_at(start, first), total_at(start, ~start),
               job.grid.lanes << (bits - kRunBits),
               ((lesser(start + span, end) - start - 1) >> bits) + 1);
    if (lead.range.size() <= span) {
      return mine.finish(job.out_row<typename Mine::Cell>(plane, lead.key) + lane, job.call.fresh,
                         job.call.initial<typename Mine::T>());
    }
    *total_at(start, first) = mine.total();
    start = first + ((start - first) & ~(span * kRun - 1));
    u32 siblings = ((lesser(start + span * kRun, end) - start - 1) >> (bits + kRunBits)) + 1;
    u64 slot = plane * job.spans.count() + job.spans.of(start, first);
    __threadfence();
    u32 before = atomicAdd(job.arrivals + slot * job.grid.lanes + lane, 1u << (8 * level));
    if ((before >> (8 * level) & 0xff) + 1 != siblings) return;
    __threadfence();
  }
}

// Few slots hold a lead. A thread looks at one, and the groups share out what the block finds.
template <class Reducer, int kCount>
__global__ __launch_bounds__(kReduceThreads,
                             kTotalBlocksPerSm) void reduce_totals(const __grid_constant__ Job job,
                                                                   Reducer reducer) {
  __shared__ Lead leads[kReduceThreads];
  __shared__ u64 planes[kReduceThreads];
  __shared__ u32 found;
  if (job.segments.is_cancelled()) return;
  const u32 thread = thread_in_block();
  if (thread == 0) found = 0;
  __syncthreads();
  if (u64 item = blockIdx.x + u64(thread) * gridDim.x; item < job.slots.count) {
    auto [plane, slot] = job.locate(job.slots, item);
    Lead lead = job.leads[job.entry_of(plane) * job.runs.count() + slot];
    if (lead.key != Segments::kNone) {
      u32 i = atomicAdd(&found, 1);
      leads[i] = lead;
      planes[i] = plane;
    }
  }
  __syncthreads();
  if (job.grid.lane() >= job.grid.lanes) return;
  for (u32 i = threadIdx.y; i < found; i += blockDim.y) {
    climb<Reducer, kCount>(job, reducer, planes[i], job.grid.lane(), leads[i]);
  }
}

}  // namespace

void finish_long_segments(Stream stream, const Job& job) {
  if (job.slots.count == 0) return;
  Grid grid = job.grid.launch_shape(kReduceThreads);
  u64 fewest = ceil_div(job.slots.count, grid.threads.x * grid.threads.y);
  u64 filling = lesser(ceil_div(job.slots.count, grid.threads.y),
                       multiprocessors() * kTotalBlocksPerSm / grid.slabs);
  // An odd number of blocks keeps apart the leads of one long segment, which are 64 slots apart.
  grid.blocks = greater(fewest, filling - lesser<u64>(filling, 1)) | 1;
  with_columns(job.call, [&](auto reducer, auto count) {
    launch(stream, reduce_totals<decltype(reducer), count()>, grid, job, reducer);
  });
}

}  // namespace jaxkern::cuda::reduction
