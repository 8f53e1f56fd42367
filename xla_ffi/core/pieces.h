// Cuts a scatter into pieces whose positions and segment keys fit 32 bits.
#pragma once

#include "core/calls.h"
#include "core/tuning.h"

namespace jaxkern {

// A sort numbers the segments of all its batches together, with one more each for padding.
inline u64 batches_per_sort(u64 positions, u64 segments) {
  return lesser(kMaxPositions / greater(positions, u64{1}), kMaxKeys / (segments + 1));
}

// Whether to visit only the segments that occur.
inline bool is_sparse(const ScatterCall& call) {
  return !call.fresh && !call.plan && !call.sorted &&
         call.extents.segments() > tuning::kSparseSegments * call.extents.positions();
}

// Whether a fresh result is better filled first and then updated in place.
inline bool fills_first(ScatterCall call) {
  call.fresh = false;
  return call.extents.count == 0 || is_sparse(call);
}

inline ScatterCall batch_range(ScatterCall call, u64 first, u64 count) {
  u64 rows = first * call.extents.outer * call.extents.positions();
  call.indices = call.indices.from(first * call.extents.positions());
  if (call.plan) call.plan += first * call.plan_stride();
  if (!call.fused()) {
    call.updates = advance(call.updates, rows * call.row_bytes());
  } else {
    call.sources.rows = call.sources.rows.from(rows);
    if (call.sources.weights) {
      call.sources.weights = advance(call.sources.weights, rows * call.weight_bytes());
    }
  }
  call.out = advance(call.out, first * call.extents.outer * call.plane_rows * call.out_row_bytes());
  call.extents.batch = count;
  return call;
}

// `call` is fresh or in place, and not empty.
template <class Visit>
void for_each_piece(const ScatterCall& call, Visit&& visit) {
  const Extents& e = call.extents;
  u64 length = lesser(e.length, (kMaxKeys - 1) / e.shared);
  u64 batches = batches_per_sort(e.positions(), length * e.shared);
  for (u64 b = 0; b < e.batch; b += batches) {
    for (u64 d = 0; d < e.length; d += length) {
      ScatterCall piece = batch_range(call, b, lesser(batches, e.batch - b));
      piece.extents.length = lesser(length, e.length - d);
      piece.indices = piece.indices.window(d, piece.extents.length);
      piece.out = advance(piece.out, d * e.shared * call.out_row_bytes());
      visit(piece);
    }
  }
}

}  // namespace jaxkern
