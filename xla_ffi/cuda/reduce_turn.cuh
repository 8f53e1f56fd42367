// Which runs a block of a reduction's first kernel takes, and where their rows are.
#pragma once

#include "cuda/reduce_job.cuh"

namespace jaxkern::cuda::reduction {

// Up to 64 sorted positions of one plane, and the row that receives their total.
struct Run {
  void* target;  // Null if there is no run.
  u64 plane;
  const u32* order;  // Of the plane's batch entry.
  u32 start, size;
};

constexpr u32 kNoRow = ~0u >> 1;

// Finds the positions in a run at `first`, `first + step` and so on, and the rows that they stand
// for: the same, or their sources. Either is kNoRow if there is none.
template <int kCount>
JK_DEVICE void find_rows(const ScatterCall& call, const Segments& segments, const Run& run,
                         u32 first, u32 step, u32 (&positions)[kCount], u32 (&rows)[kCount]) {
  JK_UNROLL
  for (u32 u = 0, i = first; u < kCount; ++u, i += step)
    positions[u] = i < run.size ? run.start + i : kNoRow;
  if (!segments.arranged) {
    JK_UNROLL
    for (u32& p : positions) p = p != kNoRow ? __ldg(run.order + p) : p;
    JK_UNROLL
    for (u32& p : positions) p = p < segments.positions ? p : kNoRow;
  }
  JK_UNROLL
  for (int u = 0; u < kCount; ++u) rows[u] = positions[u];
  if (!call.fused()) return;
  const u32* sources =
      static_cast<const u32*>(call.sources.rows.data) + run.plane * segments.positions;
  const u32 bound = lesser<u64>(call.sources.rows.bound, kNoRow);
  JK_UNROLL
  for (u32& row : rows) row = row != kNoRow ? __ldg(sources + row) : row;
  JK_UNROLL
  for (u32& row : rows) row = row < bound ? row : kNoRow;
}

// The run of a long segment that lives in `slot`, if any: the inverse of SpanSlots::of().
JK_DEVICE Lead run_in_slot(const Job& job, u64 b, u32 slot) {
  const Segments& segments = job.segments;
  bool late = slot >= job.runs.windows;
  u32 window = (slot - (late ? job.runs.windows : 0)) * kRun;
  u32 probe = late ? lesser(window + kRun, segments.positions) - 1 : window;
  u32 key = segments.key_at(b, probe);
  if (key == Segments::kNone) return {Segments::kNone};
  Range range = segments.range_around(b, key, probe);
  u32 start = late ? range.first : window + (range.first - window) % kRun;
  bool found =
      range.size() > kRun && range.first <= probe && start < range.end && (!late || start > window);
  return {found ? key : Segments::kNone, start, range};
}

// One caller for each slot `notes` its lead.
template <class Total>
JK_DEVICE Run run_of_long_segment(const Job& job, u64 plane, u32 slot, bool notes) {
  u64 b = job.entry_of(plane);
  Lead run = run_in_slot(job, b, slot);
  bool found = run.key != Segments::kNone;
  if (notes && plane == b * job.outer.divisor()) {
    bool leads = found && (run.start - run.range.first) % (kRun * kRun) == 0;
    job.leads[b * job.runs.count() + slot] = {leads ? run.key : Segments::kNone, run.start,
                                              run.range};
  }
  return {found ? job.total_row<Total>(plane, slot) : nullptr, plane, job.segments.order_of(b),
          run.start, lesser(run.range.end - run.start, kRun)};
}

// Without per-segment ranges, items are sorted positions, and a segment's first stands for it.
template <class Cell>
JK_DEVICE Run run_of_short_segment(const Job& job, u64 plane, u32 i) {
  const Segments& segments = job.segments;
  u64 b = job.entry_of(plane);
  u32 key = segments.firsts ? i : segments.sorted_key_at(b, i);
  if (!segments.firsts &&
      (key == Segments::kNone || (i > 0 && segments.sorted_key_at(b, i - 1) == key))) {
    return {};
  }
  Range range = segments.range_around(b, key, i);
  bool found = range.size() <= kRun && (range.size() != 0 || job.call.fresh);
  return {found ? job.out_row<Cell>(plane, key) : nullptr, plane, segments.order_of(b), range.first,
          range.size()};
}

// What a block of the first kernel does. Blocks take slots and single runs in turn while both last.
// Often one kind waits only for lookups and the other for bandwidth, so they run best side by side.
struct Turn {
  bool partial;  // It takes slots.
  u32 block;
  u64 slab;

  JK_DEVICE explicit Turn(const Job& job) {
    auto [i, near] = job.slabs_together(blockIdx.x);
    u32 pairs = lesser(job.slots.blocks, job.singles.blocks);
    partial = i / 2 < pairs ? i % 2 == 0 : job.slots.blocks > pairs;
    block = i / 2 < pairs ? i / 2 : i - pairs;
    slab = blockIdx.z * gridDim.y + blockIdx.y + near;
  }

  JK_DEVICE u64 lane() const { return slab * blockDim.x + threadIdx.x; }

  // The block's run number `n`. With `mixed`, a window's two slots are neighbours, which evens out
  // the blocks, since a late slot is seldom used. Otherwise the late ones go first, and leave no
  // tail.
  template <class Mine>
  JK_DEVICE Run run(const Job& job, u32 n, bool mixed, bool notes) const {
    const Items& items = partial ? job.slots : job.singles;
    u64 item = u64(block) * items.per_block + n;
    if (n >= items.per_block || item >= items.count) return {};
    auto [plane, i] = job.locate(items, item);
    if (!partial) return run_of_short_segment<typename Mine::Cell>(job, plane, i);
    u32 slot = mixed ? i / 2 + i % 2 * job.runs.windows : job.runs.count() - 1 - i;
    return run_of_long_segment<typename Mine::Total>(job, plane, slot, notes && slab == 0);
  }

  JK_DEVICE void clear_arrivals(const Job& job) const {
    if (!partial || slab != 0) return;
    u64 threads = blockDim.x * blockDim.y, step = job.slots.blocks * threads;
    u64 counters = job.call.extents.planes() * job.spans.count() * job.grid.lanes;
    for (u64 i = block * threads + thread_in_block(); i < counters; i += step) job.arrivals[i] = 0;
  }
};

}  // namespace jaxkern::cuda::reduction
