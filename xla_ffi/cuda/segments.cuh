// The positions of a scatter, grouped by segment.
#pragma once

#include "cuda/device.cuh"

namespace jaxkern::cuda {

struct Range {
  u32 first, end;

  JK_DEVICE u32 size() const { return end - first; }
};

// Whatever its arrays hold, every range that this returns lies within the positions.
struct Segments {
  static constexpr u32 kNone = ~0u;

  u32 positions, count;
  const u32* order;  // Null for sorted ids, and where `arranged` leaves no use for it.
  u64 order_stride;
  const u32* keys;  // From sort(), or null: keys are then looked up in `ids`.
  Indices ids;
  const u32 *firsts, *ends;  // Per segment, or null: ranges are then searched for in `keys`.
  u64 range_stride;
  bool arranged;       // Updates, or sources and weights, are already in sorted order.
  const u32* only_if;  // If not null and zero on the device, nothing is grouped and nothing to do.

  JK_DEVICE bool is_cancelled() const { return only_if && *only_if == 0; }

  JK_DEVICE const u32* order_of(u64 b) const { return order + b * order_stride; }

  // The caller checks the result against `positions`.
  JK_DEVICE u32 position_at(u64 b, u32 p) const { return order ? order_of(b)[p] : p; }

  JK_DEVICE u32 sorted_key_at(u64 b, u32 p) const {
    u32 key = keys[b * positions + p] - u32(b) * (count + 1);
    return key < count ? key : kNone;
  }

  // The segment at sorted position `p`, or kNone for padding.
  JK_DEVICE u32 key_at(u64 b, u32 p) const {
    if (keys) return sorted_key_at(b, p);
    u32 position = position_at(b, p);
    u64 id = position < positions ? ids[b * positions + position] : ~u64{0};
    return ids.valid(id) ? u32(id) : kNone;
  }

  JK_DEVICE Range range_of(u64 b, u32 key) const {
    u32 end = lesser(ends[b * range_stride + key], positions);
    return {lesser(firsts[b * range_stride + key], end), end};
  }

  // The range of `key`, which is the segment at `p`.
  JK_DEVICE Range range_around(u64 b, u32 key, u32 p) const {
    if (firsts) return range_of(b, key);
    const u32* here = keys + b * positions + p;
    return {p - reach(here, -1, p), p + 1 + reach(here, 1, positions - 1 - p)};
  }

 private:
  // How many of the `most` keys after `here`, going in `direction`, equal it.
  JK_DEVICE static u32 reach(const u32* here, i64 direction, u32 most) {
    u32 key = *here, found = 0, step = 1;
    auto same = [&] { return step <= most - found && here[direction * (found + step)] == key; };
    for (; same(); step *= 2) found += step;
    while (step /= 2) found += same() ? step : 0;
    return found;
  }
};

// These take one piece of a call, as for_each_piece() makes them. The first takes what it keeps
// from the piece's scratch, and may point it at sorted updates.
Segments find_segments(Stream stream, ScatterCall& call, const u32* only_if = nullptr);
void reduce_segments(Stream stream, const ScatterCall& call, const Segments& segments);

// These take a whole call that is fresh or in place, and do nothing if it does not suit them. The
// second may also give up on the device. It returns the flag that says so, taken from the scratch.
bool try_sum_in_one_launch(Stream stream, const ScatterCall& call);
const u32* try_sum_in_buckets(Stream stream, ScatterCall& call);

// These work in place, on a whole call.
void reduce_atomically(Stream stream, const ScatterCall& call);
bool fits_shared_memory(const ScatterCall& call);
void scatter_in_shared_memory(Stream stream, const ScatterCall& call);

}  // namespace jaxkern::cuda
