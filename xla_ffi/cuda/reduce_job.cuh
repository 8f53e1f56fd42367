// Reduces grouped rows in the order of core/runs.h, in two launches whatever the skew.
//
// A thread owns one vector of columns, and a group of threads along x owns a slab of a row. The
// first kernel finishes every segment of a single run, and leaves a total for each run of the
// others. The second sums 64 totals per thread, and whichever thread stores the last of 64 such
// sums goes on to the level above.
#pragma once

#include "core/runs.h"
#include "cuda/columns.cuh"
#include "cuda/segments.cuh"

namespace jaxkern::cuda::reduction {

// The run in a slot, if it is the first of 64: then the second kernel has work there.
struct alignas(16) Lead {
  u32 key, start;
  Range range;
};

// Things of which every plane has as many, dealt to blocks.
struct Items {
  Divider per_plane;
  u64 count, blocks;
  u32 per_block;
};

struct Job {
  ScatterCall call;
  Segments segments;
  RowGrid grid;
  Divider outer, lanes_per_head;
  bool one_plane;
  Divider slabs_together;  // How many slabs of the same runs are neighbouring blocks.
  SpanSlots runs, spans;   // Of 64 and of 64 * 64 positions.
  Items slots, singles;    // Run slots, and what may stand for a segment of a single run.
  Lead* leads;             // [batch, runs]
  void* totals;            // [planes, runs, row]
  u32* arrivals;           // [planes, spans, lanes], a byte per level.

  JK_DEVICE u64 entry_of(u64 plane) const { return one_plane ? 0 : outer(plane).quotient; }

  JK_DEVICE Division locate(const Items& items, u64 i) const {
    return one_plane ? Division{0, i} : items.per_plane(i);
  }

  template <class Total>
  JK_DEVICE Total* total_row(u64 plane, u32 slot) const {
    return static_cast<Total*>(totals) + (plane * runs.count() + slot) * grid.lanes;
  }

  template <class Cell>
  JK_DEVICE Cell* out_row(u64 plane, u32 key) const {
    return static_cast<Cell*>(call.out) + (plane * call.plane_rows + key) * grid.lanes;
  }
};

JK_DEVICE u32 thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Calls visit(reducer, count), where `count` is a constant: the elements of a row per thread.
template <class Visit>
void with_columns(const ScatterCall& call, Visit visit) {
  with_segment_reducer(call.element, call.op, [&](auto reducer) {
    using Wide = std::integral_constant<int, 16 / sizeof(typename decltype(reducer)::T)>;
    has_vector_rows(call) ? visit(reducer, Wide{})
                          : visit(reducer, std::integral_constant<int, 1>{});
  });
}

// Launches the second kernel.
void finish_long_segments(Stream stream, const Job& job);

}  // namespace jaxkern::cuda::reduction
