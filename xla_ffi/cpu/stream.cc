#include "cpu/stream.h"

#include <utility>

#include "core/pieces.h"
#include "core/runs.h"
#include "cpu/rows.h"

namespace jaxkern::cpu {
namespace {

template <class Visit>
void with_width(u64 row, Visit&& visit) {
  static_assert(tuning::cpu::kStreamRow == 4);
  if (row == 1) return visit(std::integral_constant<u64, 1>{});
  if (row == 2) return visit(std::integral_constant<u64, 2>{});
  if (row == 3) return visit(std::integral_constant<u64, 3>{});
  visit(std::integral_constant<u64, 4>{});
}

// Without a branch, for conditions that follow the data.
template <class T>
JK_INLINE T choose(bool condition, T yes, T no) {
  using Bits = std::conditional_t<sizeof(T) <= 2, std::conditional_t<sizeof(T) == 1, u8, u16>,
                                  std::conditional_t<sizeof(T) == 4, u32, u64>>;
  Bits a = bit_cast<Bits>(yes), b = bit_cast<Bits>(no);
  return bit_cast<T>(Bits(b ^ ((a ^ b) & -Bits(condition))));
}

template <class Reducer, u64 kWidth>
class NarrowRows {
  using T = typename Reducer::T;
  using Acc = typename Reducer::Acc;

 public:
  NarrowRows(Reducer reducer, const ScatterCall& call)
      : reducer_(reducer),
        call_(call),
        positions_(call.extents.positions()),
        segments_(call.extents.segments()) {}

  bool reduce(const Pool& pool) const {
    if constexpr (Reducer::kOrdered) {
      if (call_.deterministic || sizeof(T) != sizeof(Acc)) {
        return !is_sparse(call_) && with_tables(pool, &NarrowRows::sum_in_order);
      }
    }
    if constexpr (kOneVector) {
      bool reused = positions_ >= tuning::cpu::kPaddedReuse * segments_;
      if (reused && with_tables(pool, &NarrowRows::sum_padded)) return true;
    }
    pool.for_ranges(call_.extents.outer, plane_bytes(), [&](u64 begin, u64 end) {
      for (u64 plane = begin; plane < end; ++plane) combine_in_place(plane);
    });
    return true;
  }

 private:
  // Three floats and their count fill a vector, which one addition and one store can update.
  static constexpr bool kOneVector = kWidth == 3 && std::is_same_v<T, float>;
  using Vector = float __attribute__((vector_size(16)));

  // A destination's unfinished run.
  struct Open {
    std::conditional_t<kOneVector, float, u32> count;
    Acc sum[kWidth];
  };

  // The total of a run: one term of its destination's sum at the next level.
  struct Total {
    u32 key;
    Acc sum[kWidth];
  };

  u64 plane_bytes() const { return positions_ * (kWidth * sizeof(T) + 4); }

  T* out(u64 plane) const { return static_cast<T*>(call_.out) + plane * call_.plane_rows * kWidth; }

  template <class Visit>
  JK_INLINE void for_each_update(u64 plane, u64 begin, u64 end, Visit&& visit) const {
    const T* updates = static_cast<const T*>(call_.updates) + plane * positions_ * kWidth;
    auto update = [=](u64 p, u64 key) { visit(key, updates + p * kWidth); };
    for_each_index(call_.indices, call_.extents.shared, begin, end, update, [](u64) {});
  }

  // Visits each update as a vector whose first lane means nothing.
  template <class Visit>
  JK_INLINE void for_each_vector(u64 plane, Visit&& visit) const {
    for_each_update(plane, 0, 1,
                    [=](u64 key, const T* row) { visit(key, Vector{0, row[0], row[1], row[2]}); });
    for_each_update(plane, 1, positions_, [=](u64 key, const T* row) {
      Vector term;
      memcpy(&term, row - 1, sizeof(term));
      visit(key, term);
    });
  }

  JK_INLINE static Vector add_vector(Open* run, Vector term) {
    Vector sum;
    memcpy(&sum, __builtin_assume_aligned(run, sizeof(sum)), sizeof(sum));
    sum += term;
    memcpy(run, &sum, sizeof(sum));
    return sum;
  }

  void combine_in_place(u64 plane) const {
    const Reducer reducer = reducer_;
    T* cells = out(plane);
    if constexpr (std::is_same_v<Reducer, Extreme<T>>) {
      // With enough updates, the cells are better held as keys meanwhile.
      if (const u64 count = segments_ * kWidth; positions_ >= segments_) {
        for (u64 i = 0; i < count; ++i) cells[i] = reducer.load(cells[i]);
        for_each_update(plane, 0, positions_, [=](u64 key, const T* update) {
          T row[kWidth], *cell = cells + key * kWidth;
          for (u64 c = 0; c < kWidth; ++c) row[c] = greater(cell[c], reducer.load(update[c]));
          for (u64 c = 0; c < kWidth; ++c) cell[c] = row[c];
        });
        for (u64 i = 0; i < count; ++i) cells[i] = reducer.store(cells[i]);
        return;
      }
    }
    for_each_update(plane, 0, positions_, [=](u64 key, const T* update) {
      // The row is read whole before it is written, so that the compiler may use vectors.
      T row[kWidth], *cell = cells + key * kWidth;
      for (u64 c = 0; c < kWidth; ++c) {
        if constexpr (std::is_same_v<Reducer, Sum<T>>) {
          row[c] = reducer.store(Reducer::combine(reducer.load(cell[c]), reducer.load(update[c])));
        } else {
          row[c] = choose(reducer.load(cell[c]) < reducer.load(update[c]), update[c], cell[c]);
        }
      }
      for (u64 c = 0; c < kWidth; ++c) cell[c] = row[c];
    });
  }

  // Runs `sum` on each plane with its thread's tables, or returns false if they do not fit.
  bool with_tables(const Pool& pool, void (NarrowRows::*sum)(u64, Open*, Total*) const) const {
    const u64 planes = call_.extents.outer, runs = positions_ / kRun;
    const u64 most_totals = runs + lesser(runs, segments_);
    u64 need = segments_ * sizeof(Open) + most_totals * sizeof(Total) + 512;
    u64 workers = lesser(lesser(planes, pool.tasks_for(planes * plane_bytes())),
                         call_.scratch.room<u8>() / need);
    if (workers == 0) return false;
    pool.for_each(workers, [&](u64 w) {
      Scratch scratch = call_.scratch.share(w, workers);
      Open* open = scratch.take<Open>(segments_);
      Total* totals = scratch.take<Total>(most_totals);
      for (u64 plane = cut(planes, workers, w); plane < cut(planes, workers, w + 1); ++plane) {
        (this->*sum)(plane, open, totals);
      }
    });
    return true;
  }

  // What combine_in_place computes, on a copy of the plane whose rows are whole vectors.
  void sum_padded(u64 plane, Open* open, Total*) const {
    T* cells = out(plane);
    for (u64 key = 0; key < segments_; ++key) {
      open[key] = {0, {cells[key * 3], cells[key * 3 + 1], cells[key * 3 + 2]}};
    }
    for_each_vector(plane, [open](u64 key, Vector term) { add_vector(open + key, term); });
    for (u64 key = 0; key < segments_; ++key) memcpy(cells + key * 3, open[key].sum, 3 * sizeof(T));
  }

  void sum_in_order(u64 plane, Open* open, Total* totals) const {
    const u64 segments = segments_;
    std::fill_n(open, segments, empty());
    Total* end = totals;
    if constexpr (kOneVector) {
      for_each_vector(plane, [&end, open](u64 key, Vector term) {
        term[0] = 1;
        if (__builtin_expect(add_vector(open + key, term)[0] >= kRun, 0)) close(open, key, end);
      });
    } else {
      for_each_update(plane, 0, positions_,
                      [&end, open](u64 key, const T* row) { add(open, key, row, end); });
    }
    // Each level closes the last run of the destinations that have full ones, and then sums the
    // totals by the same rule, listing the runs that they fill over those already read.
    while (end != totals) {
      for (const Total *total = totals, *full = end; total != full; ++total) {
        if (open[total->key].count != 0) close(open, total->key, end);
      }
      const Total* last = std::exchange(end, totals);
      for (const Total* total = totals; total != last; ++total)
        add(open, total->key, total->sum, end);
    }
    T* cells = out(plane);
    for (u64 key = 0; key < segments; ++key) {
      const Open run = open[key];
      T row[kWidth], *cell = cells + key * kWidth;
      for (u64 c = 0; c < kWidth; ++c) {
        row[c] = choose(run.count > 0, Reducer().store(widen(cell[c]) + run.sum[c]), cell[c]);
      }
      for (u64 c = 0; c < kWidth; ++c) cell[c] = row[c];
    }
  }

  JK_INLINE static Open empty() {
    Open run{};
    std::fill_n(run.sum, kWidth, Reducer::identity());
    return run;
  }

  template <class Term>
  JK_INLINE static void add(Open* open, u64 key, const Term* row, Total*& end) {
    Acc sum[kWidth];
    for (u64 c = 0; c < kWidth; ++c) sum[c] = open[key].sum[c] + widen(row[c]);
    for (u64 c = 0; c < kWidth; ++c) open[key].sum[c] = sum[c];
    if (__builtin_expect(++open[key].count >= kRun, 0)) close(open, key, end);
  }

  JK_INLINE static void close(Open* open, u64 key, Total*& end) {
    memcpy(end->sum, open[key].sum, sizeof(end->sum));
    end++->key = u32(key);
    open[key] = empty();
  }

  Reducer reducer_;
  const ScatterCall& call_;
  u64 positions_, segments_;
};

}  // namespace

bool reduce_narrow_rows(const Pool& pool, const ScatterCall& call) {
  bool done = false;
  with_reducer(call.element, call.op, [&](auto reducer) {
    with_width(call.extents.row, [&](auto width) {
      done = NarrowRows<decltype(reducer), decltype(width)::value>(reducer, call).reduce(pool);
    });
  });
  return done;
}

}  // namespace jaxkern::cpu
