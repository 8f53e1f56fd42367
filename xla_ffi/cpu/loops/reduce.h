// Reduces grouped rows, a tile of columns at a time in registers. Included by row_loops.cc alone.
#pragma once

#include "core/dispatch.h"
#include "core/runs.h"
#include "cpu/loops/lanes.h"
#include "cpu/loops/window.h"
#include "cpu/prefetch.h"
#include "cpu/row_loops.h"

namespace jaxkern::cpu {
namespace {

template <class Reducer>
class PlaneReducer {
  using T = typename Reducer::T;
  using Acc = typename Reducer::Acc;
  using Cell = std::conditional_t<kIsLogSumExp<Reducer>, Acc, T>;
  using Entry = RowWindow::Entry;

 public:
  PlaneReducer(Reducer reducer, const ScatterCall& call, const Segments& segments, u64 plane)
      : reducer_(reducer),
        segments_(segments),
        row_(call.extents.row),
        heads_(call.sources.heads),
        width_(row_ / heads_),
        weighted_(call.sources.weights),
        fresh_(call.fresh),
        uncached_(segments.order && !call.fused() &&
                  segments.positions * call.row_bytes() > tuning::cpu::kCachedBytes),
        init_(call.initial<T>()),
        out_(static_cast<Cell*>(call.out) + plane * call.plane_rows * row_),
        window_(call, segments, plane) {}

  void finish(u64 begin, u64 end) {
    for (u64 i = begin; i < end; ++i) {
      if (u64 later = i + tuning::cpu::kPrefetchSegments; later < end) {
        bool written = fresh_ || segments_.offsets[later] != segments_.offsets[later + 1];
        prefetch_to_write(destination(written ? later : i),
                          lesser(row_ * sizeof(Cell), tuning::cpu::kStretchBytes));
      }
      u64 last = lesser<u64>(segments_.offsets[i + 1], segments_.positions);
      finish_segment(segments_.offsets[i], last, destination(i));
    }
  }

 private:
  static constexpr u64 kWidest = tuning::cpu::kTileBytes / sizeof(Acc);
  static constexpr u64 kSlab = tuning::cpu::kSlabBytes / sizeof(Acc);

  // At most kRun rows, and the head whose weights they take.
  struct Run {
    const Entry *begin, *end;
    u64 head;
  };

  JK_INLINE Cell* destination(u64 i) const {
    return out_ + (segments_.keys ? segments_.keys[i] : i) * row_;
  }

  JK_INLINE void finish_segment(u64 first, u64 end, Cell* out) {
    if (first >= end) {
      Cell empty;
      if constexpr (kIsLogSumExp<Reducer>) {
        empty = Reducer::identity();
      } else {
        empty = init_;
      }
      for (u64 c = 0, row = fresh_ ? row_ : 0; c < row; ++c) out[c] = empty;
      return;
    }
    for (u64 head = 0, column = 0; head < heads_; ++head, column += width_) {
      if (end - first > kRun) {
        finish_long(first, end, head, out);
      } else {
        tiles<kWidest>(run_at(first, end, head), column, width_, nullptr, out);
      }
    }
  }

  JK_INLINE Run run_at(u64 first, u64 end, u64 head) {
    const Entry* entries = window_.at(first, end);
    return {entries, entries + (end - first), head};
  }

  // Joins a total to its destination.
  JK_INLINE static Cell joined(Reducer reducer, [[maybe_unused]] T initial, Acc total) {
    if constexpr (kIsLogSumExp<Reducer>) {
      return total;
    } else {
      return reducer.store(Reducer::combine(reducer.load(initial), total));
    }
  }

  template <class Loop>
  JK_INLINE void write(const Acc* total, Cell* __restrict out, Loop loop) const {
    const Reducer reducer = reducer_;
    if constexpr (!kIsLogSumExp<Reducer>) {
      if (!fresh_) return loop([=](u64 c) { out[c] = joined(reducer, out[c], total[c]); });
    }
    loop([=, init = init_](u64 c) { out[c] = joined(reducer, init, total[c]); });
  }

  __attribute__((noinline)) void finish_long(u64 first, u64 end, u64 head, Cell* out) {
    for (u64 column = head * width_, stop = column + width_; column < stop; column += kSlab) {
      u64 count = lesser(kSlab, stop - column);
      Acc total[kSlab];
      span(first, end, head, column, count, total);
      write(total, out + column, [count](auto visit) {
        for (u64 c = 0; c < count; ++c) visit(c);
      });
    }
  }

  // The totals of `count` columns over any number of rows.
  __attribute__((noinline)) void span(u64 first, u64 end, u64 head, u64 column, u64 count,
                                      Acc* __restrict total) {
    if (end - first <= kRun) {
      return tiles<kWidest>(run_at(first, end, head), column, count, total, nullptr);
    }
    u64 step = kRun;
    while (step * kRun < end - first) step *= kRun;
    for (u64 c = 0; c < count; ++c) total[c] = Reducer::identity();
    for (u64 p = first; p < end; p += step) {
      Acc part[kSlab];
      span(p, lesser(p + step, end), head, column, count, part);
      for (u64 c = 0; c < count; ++c) total[c] = Reducer::combine(total[c], part[c]);
    }
  }

  // Leaves the totals of `count` columns in `total`, or if that is null joins them to row `out`.
  template <u64 kWidth>
  JK_INLINE void tiles(const Run& run, u64 column, u64 count, Acc* total, Cell* out) const {
    for (; count >= kWidth; column += kWidth, count -= kWidth) {
      tile<kWidth>(run, column, total, out);
      if (total) total += kWidth;
    }
    if constexpr (kWidth > 1) {
      if (count != 0) tiles<kWidth / 2>(run, column, count, total, out);
    }
  }

  template <u64 kWidth>
  __attribute__((noinline)) void tile(const Run& run, u64 column, Acc* __restrict total,
                                      Cell* __restrict out) const {
    auto columns = [](auto visit) { for_each_column<T, kWidth>(visit); };
    Acc acc[kWidth];
    if constexpr (kIsLogSumExp<Reducer>) {
      add_exponentials<kWidth>(run, column, acc);
    } else if (std::is_floating_point_v<Acc> && weighted_) {
      combine_rows<kWidth, Terms::kWeighted>(run, column, acc);
    } else {
      combine_rows<kWidth, Terms::kPlain>(run, column, acc);
    }
    if (!total) return write(acc, out + column, columns);
    columns([&](u64 c) { total[c] = acc[c]; });
  }

  // An entry's row at a column, or null, after asking for a later one.
  template <u64 kWidth>
  JK_INLINE const T* fetch(const Entry* entry, u64 column) const {
    if (auto* later = static_cast<const T*>(entry[tuning::cpu::kPrefetchRows].row)) {
      if (kWidth == kWidest && uncached_) {
        prefetch_to_read<Cache::kSecond>(later + column, kWidth * sizeof(T));
      } else {
        prefetch_to_read(later + column, kWidth * sizeof(T));
      }
      // A narrow tile may lie across two cache lines.
      if (kWidth != kWidest && kWidth > 1) prefetch_to_read(later + column + kWidth - 1, sizeof(T));
    }
    return entry->row ? static_cast<const T*>(entry->row) + column : nullptr;
  }

  template <u64 kWidth, Terms kTerms>
  JK_INLINE void combine_rows(Run run, u64 column, Acc* acc) const {
    const Reducer reducer = reducer_;
    for_each_column<T, kWidth>([=](u64 c) { acc[c] = Reducer::identity(); });
    for (const Entry* entry = run.begin; entry != run.end; ++entry) {
      const T* row = fetch<kWidth>(entry, column);
      if (!row) continue;
      Acc weight{};
      if (kTerms == Terms::kWeighted) weight = static_cast<const Acc*>(entry->weights)[run.head];
      for_each_column<T, kWidth>([=](u64 c) {
        Acc value = reducer.load(row[c]);
        if constexpr (kTerms == Terms::kWeighted) value *= weight;
        acc[c] = Reducer::combine(acc[c], value);
      });
    }
  }

  // Finding the peak first makes the exponentials independent of each other.
  template <u64 kWidth>
  JK_INLINE void add_exponentials(Run run, u64 column, Acc* acc) const {
    auto columns = [](auto visit) { for_each_column<T, kWidth>(visit); };
    T values[kRun * kWidth], peak[kWidth], sum[kWidth];
    columns([&](u64 c) { peak[c] = Reducer::identity().peak, sum[c] = 0; });
    for (const Entry* entry = run.begin; entry != run.end; ++entry) {
      const T* row = fetch<kWidth>(entry, column);
      if (row) columns([&](u64 c) { peak[c] = greater(peak[c], row[c]); });
    }
    u64 count = 0;
    for (const Entry* entry = run.begin; entry != run.end; ++entry) {
      if (!entry->row) continue;
      const T* row = static_cast<const T*>(entry->row) + column;
      columns([&](u64 c) { values[count + c] = below(row[c], peak[c]); });
      count += kWidth;
    }
    exponentiate(values, count);
    for (T* v = values; v != values + count; v += kWidth) columns([&](u64 c) { sum[c] += v[c]; });
    columns([&](u64 c) { acc[c] = {peak[c], sum[c]}; });
  }

  Reducer reducer_;
  const Segments segments_;
  u64 row_, heads_, width_;
  bool weighted_, fresh_, uncached_;
  T init_;
  Cell* out_;
  RowWindow window_;
};

void reduce(const ScatterCall& call, const Segments& segments, u64 plane, u64 begin, u64 end) {
  with_segment_reducer(call.element, call.op, [&](auto reducer) {
    PlaneReducer<decltype(reducer)>(reducer, call, segments, plane).finish(begin, end);
  });
}

}  // namespace
}  // namespace jaxkern::cpu
