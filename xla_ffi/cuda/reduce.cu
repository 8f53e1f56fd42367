// The first kernel of a reduction, in two forms, and the choice between them.
#include <utility>

#include "cuda/reduce_list.cuh"

namespace jaxkern::cuda {
namespace reduction {
namespace {

template <class Reducer>
constexpr bool kCanWeigh = std::is_floating_point_v<typename Reducer::Acc>;

template <class Mine>
JK_DEVICE void deliver(const ScatterCall& call, const Mine& mine, void* target, u64 lane,
                       bool partial, typename Mine::T initial) {
  if (partial) {
    static_cast<typename Mine::Total*>(target)[lane] = mine.total();
  } else {
    mine.finish(static_cast<typename Mine::Cell*>(target) + lane, call.fresh, initial);
  }
}

// Adds consecutive rows of one element each, 16 bytes at a time. Declines if those would reach
// outside the updates.
template <class Mine, class Row>
JK_DEVICE bool add_column(const Job& job, Mine& mine, u64 first, u32 size) {
  constexpr u32 kCount = 16 / sizeof(Row);
  using Word = Vector<Row, kCount>;
  const Row* rows = static_cast<const Row*>(job.call.updates) + first;
  const u32 skip = reinterpret_cast<u64>(rows) % 16 / sizeof(Row);
  const u64 total = job.call.extents.planes() * job.segments.positions;
  if (first < skip || first + size + kCount > total) return false;
  for (u32 i = 0; i < skip + size; i += kRowsInFlight * kCount) {
    Word words[kRowsInFlight];
    JK_UNROLL
    for (u32 u = 0; u < kRowsInFlight; ++u) {
      words[u] = load_word_if<Word>(i + u * kCount < skip + size, rows - skip + i + u * kCount);
    }
    JK_UNROLL
    for (u32 n = 0; n < kRowsInFlight * kCount; ++n) {
      if (i + n - skip < size) mine.add_row(words[n / kCount].at[n % kCount]);
    }
  }
  return true;
}

// A group finds one run and reads it.
template <class Reducer, int kCount>
__global__ __launch_bounds__(kReduceThreads, kReduceBlocksPerSm) void reduce_own_runs(
    const __grid_constant__ Job job, Reducer reducer) {
  using Mine = Columns<Reducer, kCount>;
  using Row = typename Mine::Row;
  constexpr int kBatch = sizeof(Row) == 16 ? kRowsInFlight : kElementsInFlight;
  const Segments& segments = job.segments;
  if (segments.is_cancelled()) return;
  const Turn turn(job);
  turn.clear_arrivals(job);
  const u64 lane = turn.lane(), lanes = job.grid.lanes;
  const Run run = turn.run<Mine>(job, threadIdx.y, false, threadIdx.x == 0);
  if (!run.target || lane >= lanes) return;

  Mine mine(reducer);
  const u64 base = run.plane * segments.positions;
  bool done = false;
  if constexpr (sizeof(Row) < 16 && !kIsLogSumExp<Reducer>) {
    done = lanes == 1 && segments.arranged && !job.call.fused() &&
           add_column<Mine, Row>(job, mine, base + run.start, run.size);
  }
  const Reader<Mine> reader(job.call, base, lane, lanes, job.lanes_per_head);
  const bool weighted = kCanWeigh<Reducer> && job.call.terms == Terms::kWeighted;
  for (u32 i = 0; !done && i < run.size; i += kBatch) {
    u32 positions[kBatch], rows[kBatch];
    find_rows(job.call, segments, run, i, 1, positions, rows);
    Row values[kBatch];
    typename Mine::Acc weights[kBatch];
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      values[u] = load_word_if<Row>(rows[u] != kNoRow, reader.rows + rows[u] * lanes);
      if constexpr (kCanWeigh<Reducer>)
        weights[u] = reader.weight_if(weighted && rows[u] != kNoRow, positions[u]);
    }
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      if (rows[u] == kNoRow) continue;
      if constexpr (kCanWeigh<Reducer>) {
        mine.add_row(values[u], weighted ? weights[u] : 1);
      } else {
        mine.add_row(values[u]);
      }
    }
  }
  deliver(job.call, mine, run.target, lane, turn.partial, job.call.initial<typename Mine::T>());
}

// Reads a group's share of the list as one stream, so that short runs too keep loads in flight.
template <class Reducer, int kCount, bool kLean, bool kWeighted>
JK_DEVICE void add_rows(const Job& job, Reducer reducer, const RunList<kWeighted>& list, u64 lane,
                        bool partial) {
  using Mine = Columns<Reducer, kCount>;
  using Row = typename Mine::Row;
  constexpr u32 kLast = RunList<kWeighted>::kLast;
  constexpr int kBatch = sizeof(Row) < 16 ? kElementsInFlight
                         : kLean          ? kRowsInFlight
                                          : kListedRowsInFlight;
  static_assert(kBatch <= RunList<kWeighted>::kReadAhead);
  const ScatterCall& call = job.call;
  const Reader<Mine> reader(call, list.first_plane() * job.segments.positions, lane, job.grid.lanes,
                            job.lanes_per_head);
  const u32 row_bytes = job.grid.lanes * sizeof(Row);

  u32 run = list.first_run(threadIdx.y);
  const u32 last = list.first_run(threadIdx.y + 1), end = list.first_entry(last);
  for (u32 r = run; !partial && !call.fresh && r < last; ++r) {
    prefetch_to_l2(static_cast<typename Mine::Cell*>(list.target(r)) + lane);
  }
  const auto initial = call.initial<typename Mine::T>();
  Mine mine(reducer);
  for (u32 i = list.first_entry(run); i < end; i += kBatch) {
    u32 entries[kBatch];
    Row values[kBatch];
    typename Mine::Acc weights[kBatch];
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      u32 entry = static_cast<const volatile u32*>(list.entries() + i)[u];
      entries[u] = u < int(end - i) ? entry : kNoRow;
    }
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      u32 row = entries[u] & ~kLast;
      values[u] = load_word_if<Row>(row != kNoRow, advance(reader.rows, u64{row} * row_bytes));
      if constexpr (kWeighted)
        weights[u] = reader.weight_if(row != kNoRow, (list.positions() + i)[u]);
    }
    JK_UNROLL
    for (int u = 0; u < kBatch; ++u) {
      if ((entries[u] & ~kLast) != kNoRow) {
        if constexpr (kWeighted) {
          mine.add_row(values[u], weights[u]);
        } else {
          mine.add_row(values[u]);
        }
      }
      if (!(entries[u] & kLast)) continue;
      deliver(call, mine, list.target(run++), lane, partial, initial);
      mine.clear();
    }
  }
}

// A block lists the rows of its runs, and its groups share them out.
template <class Reducer, int kCount, bool kWeighted = false, bool kLean = false>
__global__ __launch_bounds__(
    kReduceThreads,
    blocks_that_fit(kReduceThreads,
                    kLean ? kLeanBlocksPerSm
                          : kReduceBlocksPerSm)) void reduce_listed_runs(const __grid_constant__ Job
                                                                             job,
                                                                         Reducer reducer) {
  __shared__ RunList<kWeighted> list;
  if (job.segments.is_cancelled()) return;
  const Turn turn(job);
  const u32 thread = thread_in_block(), threads = blockDim.x * blockDim.y;
  if (thread < kWarp)
    list.set_runs(turn.run<Columns<Reducer, kCount>>(job, thread, true, true), thread);
  turn.clear_arrivals(job);
  __syncthreads();
  if (list.is_empty()) return;
  list.fill(job.call, job.segments, thread, threads, blockDim.y);
  __syncthreads();
  if (turn.lane() < job.grid.lanes)
    add_rows<Reducer, kCount, kLean>(job, reducer, list, turn.lane(), turn.partial);
}

struct Plan {
  Job job;
  Grid grid;
  bool listed;
};

Items deal(const Extents& e, u64 per_plane, u64 per_block) {
  u64 count = e.planes() * per_plane;
  return {Divider(per_plane), count, ceil_div(count, per_block), u32(per_block)};
}

// Whether to keep a table in L2 by reading it in slabs. Each slab looks up its sources again, which
// pays only for many that are already arranged.
bool is_cached(const ScatterCall& call, const Segments& segments) {
  return call.fused() && segments.arranged && call.extents.positions() >= kArrangedEdges;
}

// For threads that each take `lane_bytes` of a row.
Plan make_plan(const ScatterCall& call, const Segments& segments, u64 lane_bytes, u64 total_bytes) {
  const Extents& e = call.extents;
  u64 lanes = call.row_bytes() / lane_bytes;
  Job job{call, segments, {1, lanes}, Divider(e.outer), Divider(lanes / call.sources.heads)};
  job.one_plane = e.planes() == 1;
  job.runs = SpanSlots::over(e.positions(), kRunBits);
  job.spans = SpanSlots::over(e.positions(), 2 * kRunBits);
  Scratch scratch = call.scratch;
  job.leads = scratch.take<Lead>(e.batch * job.runs.count());
  job.totals = scratch.take<u8>(e.planes() * job.runs.count() * lanes * total_bytes);
  job.arrivals = scratch.take<u32>(e.planes() * job.spans.count() * lanes);

  u64 table_rows = is_cached(call, segments) ? call.sources.rows.bound : 0;
  u64 width = cached_lanes(table_rows, e.planes() * e.positions(), lanes, lane_bytes);
  Grid runs = job.grid.launch_shape(kReduceThreads, width);
  // A list holds too few runs to occupy a block with narrow rows, and long stretches need none.
  bool stretches = segments.arranged && !call.fused() && e.positions() >= kRun * e.segments();
  // It numbers the rows of all its planes in 31 bits, and their bytes in 32.
  bool numbered = lesser<u64>(e.planes(), kWarp) * e.positions() <= kMaxPositions &&
                  call.row_bytes() < u64{1} << 32;
  bool listed = lanes >= kListedLanes && !stretches && numbered;
  u64 singles = segments.firsts ? e.segments() : e.positions();
  u64 groups = runs.threads.y, slots_per_block = groups, singles_per_block = groups;
  if (listed) {
    groups = runs.threads.y = lesser<u64>(groups, kWarp);
    // A group gets several short runs, as long as that leaves enough blocks.
    u64 busy = multiprocessors() * kReduceBlocksPerSm;
    u64 per_group = lesser(kRowsPerGroup * singles / (e.positions() + singles),
                           e.planes() * singles * runs.slabs / (groups * busy));
    slots_per_block = lesser<u64>(kSlotsPerGroup * groups, kWarp);
    singles_per_block = clamp<u64>(per_group * groups, groups, kWarp);
  }
  job.slots = deal(e, job.runs.count(), slots_per_block);
  job.singles = deal(e, singles, singles_per_block);
  runs.blocks = job.slots.blocks + job.singles.blocks;
  // Rows that are read once are best read whole. A table is more likely to stay cached by slabs.
  job.slabs_together = Divider(call.fused() ? 1 : runs.slabs);
  if (!call.fused()) runs.blocks *= std::exchange(runs.slabs, 1);

  return {job, runs, listed};
}

template <class Reducer, int kCount>
void reduce(Stream stream, const ScatterCall& call, const Segments& segments, Reducer reducer) {
  using Mine = Columns<Reducer, kCount>;
  Plan plan = make_plan(call, segments, sizeof(typename Mine::Row), sizeof(typename Mine::Total));
  auto* kernel = reduce_listed_runs<Reducer, kCount>;
  if constexpr (std::is_same_v<Reducer, Sum<float>>) {
    if (kCount == 1 || is_cached(call, segments))
      kernel = reduce_listed_runs<Reducer, kCount, false, true>;
  }
  if constexpr (kCanWeigh<Reducer>) {
    if (call.terms == Terms::kWeighted) kernel = reduce_listed_runs<Reducer, kCount, true>;
  }
  if (!plan.listed) kernel = reduce_own_runs<Reducer, kCount>;
  launch(stream, kernel, plan.grid, plan.job, reducer);
  finish_long_segments(stream, plan.job);
}

}  // namespace
}  // namespace reduction

void reduce_segments(Stream stream, const ScatterCall& call, const Segments& segments) {
  reduction::with_columns(call, [&](auto reducer, auto count) {
    reduction::reduce<decltype(reducer), count()>(stream, call, segments, reducer);
  });
}

}  // namespace jaxkern::cuda
