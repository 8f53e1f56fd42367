// The runs that one block reduces, listed row by row in shared memory.
//
// Finding a row takes a chain of up to five loads. Here each is made by one thread, for all the
// block's rows at once, so that the threads that read the rows never wait for a lookup.
#pragma once

#include "cuda/reduce_turn.cuh"

namespace jaxkern::cuda::reduction {

template <bool kWeighted>
class RunList {
 public:
  static constexpr u32 kMostRuns = kWarp, kReadAhead = 8;

  // An entry is a row, counted from first_plane() unless it is a source, and kLast if it ends a
  // run. A run without rows has one entry.
  static constexpr u32 kLast = ~kNoRow;

  // The first warp calls this with a run per lane, in order of their planes.
  JK_DEVICE void set_runs(const Run& run, u32 lane) {
    u32 size = run.target ? greater(run.size, 1u) : 0, end = warp_inclusive_sum(size, lane);
    u32 present = __ballot_sync(kAllLanes, size != 0), lower = (1u << lane) - 1;
    u32 i = size != 0 ? __popc(present & lower) : __popc(present) + __popc(~present & lower);
    runs_[i] = run;
    firsts_[i + 1] = end | (size != 0 ? 0 : kLast);
    if (lane == kWarp - 1) firsts_[0] = 0, size_ = end, count_ = __popc(present);
  }

  // Every thread calls this, after a barrier. Also deals whole runs into `parts` of similar sizes.
  JK_DEVICE void fill(const ScatterCall& call, const Segments& segments, u32 thread, u32 threads,
                      u32 parts) {
    constexpr u32 kCount = kElementsInFlight;
    if (thread < parts)
      parts_[thread] = count_ <= parts ? lesser(thread, count_) : run_of(thread * size_ / parts);
    if (thread == 0) parts_[parts] = count_;
    // Each run gets the same number of threads, a power of two.
    const u32 bits = __clz(count_ - 1) - __clz(threads) - 1, step = 1u << bits, r = thread >> bits;
    if (r >= count_) return;
    const Run run = runs_[r];
    const u32 size = greater(run.size, 1u), start = firsts_[r];
    const u32 base = u32(run.plane - first_plane()) * segments.positions,
              shift = call.fused() ? 0 : base;
    for (u32 first = thread % step; first < size; first += kCount * step) {
      u32 positions[kCount], rows[kCount];
      find_rows(call, segments, run, first, step, positions, rows);
      JK_UNROLL
      for (u32 u = 0, i = first; u < kCount; ++u, i += step) {
        if (i >= size) break;
        entries_[start + i] =
            (rows[u] != kNoRow ? rows[u] + shift : kNoRow) | (i + 1 == size ? kLast : 0);
        if constexpr (kWeighted) positions_[start + i] = positions[u] + base;
      }
    }
  }

  JK_DEVICE bool is_empty() const { return count_ == 0; }
  JK_DEVICE u64 first_plane() const { return runs_[0].plane; }
  JK_DEVICE u32 first_run(u32 part) const { return parts_[part]; }
  JK_DEVICE u32 first_entry(u32 run) const { return firsts_[run]; }
  JK_DEVICE void* target(u32 run) const { return runs_[run].target; }

  // These may be read up to kReadAhead past the end.
  JK_DEVICE const u32* entries() const { return entries_; }
  JK_DEVICE const u32* positions() const { return positions_; }

 private:
  static constexpr u32 kRoom = kMostRuns * kRun + kReadAhead;

  JK_DEVICE u32 run_of(u32 entry) const {
    u32 run = 0;
    JK_UNROLL
    for (u32 step = kMostRuns / 2; step != 0; step /= 2) {
      if (firsts_[run + step] <= entry) run += step;
    }
    return run;
  }

  Run runs_[kMostRuns];
  u32 count_, size_;
  u32 firsts_[kMostRuns + 1];  // In entries. Beyond every entry after the last run's end.
  u32 parts_[kMostRuns + 1];
  u32 entries_[kRoom];
  u32 positions_[kWeighted ? kRoom : 1];
};

}  // namespace jaxkern::cuda::reduction
