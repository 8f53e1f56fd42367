// One thread's share of the columns of a row, while it reduces them.
#pragma once

#include "cuda/device.cuh"

namespace jaxkern::cuda {

template <class Reducer, int kCount>
class Columns {
 public:
  using T = typename Reducer::T;
  using Acc = typename Reducer::Acc;
  using Row = Vector<T, kCount>;
  using Total = Vector<Acc, kCount>;
  using Cell = std::conditional_t<kIsLogSumExp<Reducer>, Total, Row>;  // Its part of the result.

  JK_DEVICE explicit Columns(Reducer reducer = {}) : reducer_(reducer) { clear(); }

  JK_DEVICE const Total& total() const { return total_; }

  JK_DEVICE void clear() {
    JK_UNROLL
    for (int c = 0; c < kCount; ++c) total_.at[c] = Reducer::identity();
  }

  JK_DEVICE void add_row(const Row& row) {
    JK_UNROLL
    for (int c = 0; c < kCount; ++c) add(c, reducer_.load(row.at[c]));
  }

  JK_DEVICE void add_row(const Row& row, Acc weight) {
    JK_UNROLL
    for (int c = 0; c < kCount; ++c) add(c, reducer_.load(row.at[c]) * weight);
  }

  JK_DEVICE void add_total(const Total& total) {
    JK_UNROLL
    for (int c = 0; c < kCount; ++c) add(c, total.at[c]);
  }

  JK_DEVICE void finish(Cell* cell, bool fresh, T initial) const {
    if constexpr (kIsLogSumExp<Reducer>) {
      *cell = total_;
    } else {
      Row row;
      JK_UNROLL
      for (int c = 0; c < kCount; ++c) row.at[c] = initial;
      if (!fresh) row = load_word<Row>(cell);
      JK_UNROLL
      for (int c = 0; c < kCount; ++c) {
        row.at[c] = reducer_.store(Reducer::combine(reducer_.load(row.at[c]), total_.at[c]));
      }
      store_streaming(cell, row);
    }
  }

 private:
  JK_DEVICE void add(int c, Acc value) { total_.at[c] = Reducer::combine(total_.at[c], value); }

  Reducer reducer_;
  Total total_;
};

// Extremes of 16-bit elements, two to an instruction: one at a time, they could not keep up with
// memory.
template <>
class Columns<Extreme<u16>, 8> {
 public:
  using T = u16;
  using Acc = u16;
  using Row = Vector<u32, 4>;
  using Total = Row;
  using Cell = Row;

  JK_DEVICE explicit Columns(Extreme<u16> e)
      : magnitude_(twice(e.magnitude)), flip_(twice(e.flip)), nans_(twice(e.nans)) {}

  JK_DEVICE const Total& total() const { return total_; }
  JK_DEVICE void clear() { total_ = {}; }

  JK_DEVICE void add_row(Row row) {
    JK_UNROLL
    for (u32& pair : row.at) pair = __vsub2(fold(pair) ^ flip_, nans_);
    add_total(row);
  }

  JK_DEVICE void add_total(const Total& total) {
    JK_UNROLL
    for (int c = 0; c < 4; ++c) total_.at[c] = __vmaxu2(total_.at[c], total.at[c]);
  }

  JK_DEVICE void finish(Cell* cell, bool fresh, T initial) const {
    Columns all = *this;
    u32 start = twice(initial);
    all.add_row(fresh ? Row{{start, start, start, start}} : load_word<Row>(cell));
    JK_UNROLL
    for (u32& pair : all.total_.at) pair = fold(__vadd2(pair, nans_) ^ flip_);
    store_streaming(cell, all.total_);
  }

 private:
  JK_DEVICE static u32 twice(u16 value) { return value * 0x10001u; }

  JK_DEVICE u32 fold(u32 pair) const {
    return pair ^ ((pair >> 15 & 0x10001u) * 0xffffu & magnitude_);
  }

  u32 magnitude_, flip_, nans_;
  Total total_{};
};

// Where one thread's columns and weights are, for the positions from `base` on. It is `lane` of the
// `lanes` that share a row.
template <class Mine>
struct Reader {
  const typename Mine::Row* rows;
  const typename Mine::Acc* weights;
  u64 heads;

  JK_DEVICE Reader(const ScatterCall& call, u64 base, u64 lane, u64 lanes,
                   const Divider& lanes_per_head)
      : heads(call.sources.heads) {
    rows = static_cast<decltype(rows)>(call.updates) + (call.fused() ? 0 : base * lanes) + lane;
    weights = static_cast<decltype(weights)>(call.sources.weights) + base * heads +
              lanes_per_head(lane).quotient;
    asm("" : "+l"(rows));  // Or its terms are added again for every row.
  }

  JK_DEVICE auto weight_if(bool wanted, u32 position) const {
    return load_word_if<typename Mine::Acc>(wanted, weights + position * heads);
  }
};

// Whether a thread can take 16 bytes of each row.
inline bool has_vector_rows(const ScatterCall& call) {
  return common_word(call.row_bytes() / call.sources.heads, call.updates, call.out) == 16;
}

}  // namespace jaxkern::cuda
