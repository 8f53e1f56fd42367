// Finds the update rows at a stretch of sorted positions. Included by row_loops.cc alone.
#pragma once

#include "core/runs.h"
#include "core/tuning.h"
#include "cpu/row_loops.h"

namespace jaxkern::cpu {
namespace {

// Looking up many rows at once lets the cache misses on their sources overlap, and keeps the checks
// on a plan out of the loops over columns.
class RowWindow {
 public:
  // `row` is null where there is nothing to add. Otherwise `weights` has one entry per head.
  struct Entry {
    const void *row, *weights;
  };

  RowWindow(const ScatterCall& call, const Segments& segments, u64 plane)
      : call_(call), segments_(segments), plane_(plane) {}

  // The entries of sorted positions [first, end), a run at most, and of kPrefetchRows more.
  JK_INLINE const Entry* at(u64 first, u64 end) {
    if (first < first_ || end > end_) move_to(first);
    return entries_ + (first - first_);
  }

 private:
  static_assert(tuning::cpu::kWindowRows >= kRun);

  __attribute__((noinline)) void move_to(u64 first) {
    first_ = first;
    end_ = lesser(first + tuning::cpu::kWindowRows, segments_.positions);
    const u64 stop = end_ + tuning::cpu::kPrefetchRows, listed = lesser(stop, segments_.positions);
    const u64 positions = call_.extents.positions(), before = plane_ * positions;
    const u64 bytes = call_.row_bytes();
    const u64 weight_bytes = call_.weight_bytes();
    const u32* order = segments_.order;
    const void *updates = call_.updates, *weights = call_.sources.weights;
    const Indices sources = call_.sources.rows;
    const bool fused = call_.fused();
    for (u64 p = first; p < listed; ++p) {
      u64 position = order ? order[p] : p, q = before + position;
      Entry& entry = entries_[p - first];
      entry.row = nullptr;
      if (position >= positions) continue;
      u64 source = fused ? sources[q] : q;
      if (!fused || sources.valid(source)) entry.row = advance(updates, source * bytes);
      if (weights) entry.weights = advance(weights, q * weight_bytes);
    }
    for (u64 p = listed; p < stop; ++p) entries_[p - first].row = nullptr;
  }

  const ScatterCall& call_;
  const Segments& segments_;
  u64 plane_, first_ = 0, end_ = 0;
  Entry entries_[tuning::cpu::kWindowRows + tuning::cpu::kPrefetchRows];
};

}  // namespace
}  // namespace jaxkern::cpu
