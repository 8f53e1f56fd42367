// The second half of nonzero: lists the set bits, and pads the result.
#pragma once

#include "cuda/nonzero_pack.cuh"

namespace jaxkern::cuda::nonzero {

constexpr u32 kHalfBits = kWarp * 32, kStepBits = 2 * kHalfBits;  // What a warp expands at a time.

// Writes the results of one call.
struct Output {
  void *indices, *count;
  const void* fill;
  u64 size;
  u32 rank;
  bool wide, fill_per_batch;
  Divider dims[kMaxRank];

  explicit Output(const NonzeroCall& call)
      : indices(call.indices),
        count(call.count),
        fill(call.fill),
        size(call.size),
        rank(call.rank),
        wide(call.index_size == 8),
        fill_per_batch(call.fill_per_batch),
        dims() {
    for (u32 axis = 0; axis < rank; ++axis) dims[axis] = Divider(call.dims[axis]);
  }

  JK_DEVICE void put(void* array, u64 i, u64 value) const {
    if (wide) {
      static_cast<u64*>(array)[i] = value;
    } else {
      static_cast<u32*>(array)[i] = value;
    }
  }

  JK_DEVICE void write(u64 b, u64 slot, u64 flat) const {
    u64 at = (b * size + slot) * rank;
    for (int axis = int(rank) - 1; axis > 0; --axis) {
      Division d = dims[axis](flat);
      put(indices, at + axis, d.remainder);
      flat = d.quotient;
    }
    if (rank != 0) put(indices, at, flat);
  }

  // Called by threads 0 to `threads` - 1 of a row, at least kMaxRank of them.
  JK_DEVICE void finish(u64 b, u64 found, u32 thread, u32 threads) const {
    if (thread == 0) put(count, b, found);
    if (rank == 0 || found >= size) return;
    u32 stride = threads - threads % rank;  // So that each thread stays in one column.
    if (thread >= stride) return;
    u64 value = Indices{fill, wide}[(fill_per_batch ? b * rank : 0) + thread % rank];
    for (u64 i = (b * size + found) * rank + thread; i < (b + 1) * size * rank; i += stride) {
      put(indices, i, value);
    }
  }
};

// The bits of one step. Each lane holds 32 of each half.
struct Step {
  u32 bits[2], ends[2];  // `ends` counts the step's set bits up to and including these.
  u32 count;

  JK_DEVICE explicit Step(uint2 words) : bits{words.x, words.y} {
    u32 both = warp_inclusive_sum(__popc(bits[0]) | __popc(bits[1]) << 16, threadIdx.x % kWarp);
    u32 totals = __shfl_sync(kAllLanes, both, kWarp - 1);
    ends[0] = u16(both), ends[1] = u16(totals) + (both >> 16);
    count = u16(totals) + (totals >> 16);
  }

  // Each lane calls visit(rank, position) for its own set bits.
  template <class Visit>
  JK_DEVICE void for_each_bit(Visit visit) const {
    JK_UNROLL
    for (int half = 0; half < 2; ++half) {
      for (u32 left = bits[half], rank = ends[half], top; left != 0; left ^= 1u << top) {
        top = 31 - __clz(left);
        visit(--rank, half * kHalfBits + threadIdx.x % kWarp * 32 + top);
      }
    }
  }

  // Lists the positions of the set bits. If they are dense, the lanes take four neighbouring bits
  // each, which keeps their stores in different banks.
  JK_DEVICE void list(u16* positions) const {
    if (!__any_sync(kAllLanes, __popc(bits[0]) + __popc(bits[1]) > kNonzeroDenseBits)) {
      return for_each_bit([&](u32 rank, u32 position) { positions[rank] = position; });
    }
    const u32 lane = threadIdx.x % kWarp;
    JK_UNROLL
    for (u32 first = 0; first < kStepBits; first += 4 * kWarp) {
      u32 half = first / kHalfBits, owner = first % kHalfBits / 32 + lane / 8;
      u32 rest = __shfl_sync(kAllLanes, bits[half], owner) >> (lane % 8 * 4);
      u16* to = positions + (__shfl_sync(kAllLanes, ends[half], owner) - __popc(rest));
      JK_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (rest >> i & 1) *to++ = first + lane * 4 + i;
      }
    }
  }
};

// Writes the indices of one step's bits from `slot` on, and counts them. Unless there are few, they
// pass through `stage` so that the stores coalesce.
JK_DEVICE u32 expand_step(const Output& out, u64 b, u64 slot, Step step, u64 base, u16* stage) {
  const u32 lane = threadIdx.x % kWarp, count = lesser<u64>(step.count, out.size - slot);
  const bool plain = out.rank == 1 && !out.wide;
  u32* to = static_cast<u32*>(out.indices) + b * out.size + slot;
  if (plain && count <= 2 * kWarp) {
    step.for_each_bit([&](u32 rank, u32 position) {
      if (rank < count) to[rank] = u32(base) + position;
    });
    return count;
  }
  // The stage is aligned as the output is in its cache line.
  const u32 first = plain ? u32(reinterpret_cast<u64>(to) / 4) % kWarp : 0, end = first + count;
  step.list(stage + first);
  __syncwarp();
  if (plain) {
    to -= first;
    u32 edge = lane < 4 ? (first & ~3u) + lane : (end & ~3u) + lane - 4;
    if (lane < 8 && edge >= first && edge < end) to[edge] = u32(base) + stage[edge];
#pragma unroll 2
    for (u32 i = lane * 4 + (lane * 4 < first ? 4 * kWarp : 0); i + 4 <= end; i += 4 * kWarp) {
      auto four = *reinterpret_cast<const Vector<u16, 4>*>(stage + i);
      u32 origin = base;
      store_streaming(to + i, uint4{origin + four.at[0], origin + four.at[1], origin + four.at[2],
                                    origin + four.at[3]});
    }
  } else {
#pragma unroll 1
    for (u32 i = lane; i < count; i += kWarp) out.write(b, slot + i, base + stage[i]);
  }
  __syncwarp();
  return count;
}

// Calls visit(i, array[i]) for every `step`-th i from `first`, with several loads in flight. It may
// also pass zeros from beyond `end`.
template <class T, class Visit>
JK_DEVICE void for_each_loaded(const T* array, u32 first, u32 end, u32 step, Visit visit) {
#pragma unroll 1
  for (; first < end; first += kElementsInFlight * step) {
    T values[kElementsInFlight];
    JK_UNROLL
    for (u32 u = 0; u < kElementsInFlight; ++u)
      values[u] = u * step < end - first ? (array + first)[u * step] : 0;
    JK_UNROLL
    for (u32 u = 0; u < kElementsInFlight; ++u) visit(first + u * step, values[u]);
  }
}

// A span is shared by 2^split warps, so a chunk by as many blocks. Later blocks of a row only pad.
JK_DEVICE void expand_chunk(const Packed& p, const Output& out, u32 turn, u32 blocks_per_row,
                            u32 split) {
  alignas(8) __shared__ u16 stages[kWarps][kStepBits + kWarp];
  alignas(16) __shared__ u64 sums[2][kWarps];
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const u32 block = turn % blocks_per_row;
  const u64 b = turn / blocks_per_row, part = u64(block) * kWarps + warp, span = part >> split;
  const u32 chunk = block >> split, share = round_up(p.span >> split, kWarp);

  // From here on, words are counted from the span's first.
  const u64 origin = lesser(span * p.span, p.words);
  const u64* bits = p.bits + b * p.words + origin;
  const u32 begin = part % (1u << split) * share;
  const u32 end = lesser<u64>(lesser<u32>(begin + share, p.span), p.words - origin);
  auto load_step = [&](u32 word) {
    const u32* from = reinterpret_cast<const u32*>(bits + word) + lane;
    int left = end - word - lane / 2;
    return uint2{left > 0 ? from[0] : 0, left > kWarp / 2 ? from[kWarp] : 0};
  };
  uint2 words = load_step(begin);
  u32 in_chunk = 0;
  if (begin < end) {
    if (lane < span % kWarps) in_chunk = p.warp_counts[(b * p.chunks + chunk) * kWarps + lane];
    for_each_loaded(bits, lane, begin, kWarp, [&](u32, u64 word) { in_chunk += __popcll(word); });
  }
  u64 slot = 0, found = 0;
  for_each_loaded(p.chunk_counts + b * p.chunks, threadIdx.x, p.chunks, kThreads,
                  [&](u32 c, u32 count) {
                    found += count;
                    slot += c < chunk ? count : 0;
                  });
  slot = warp_sum(slot);
  found = warp_sum(found);
  if (lane == 0) sums[0][warp] = slot, sums[1][warp] = found;
  __syncthreads();
  slot = warp_sum(in_chunk);
  found = 0;
  JK_UNROLL
  for (int i = 0; i < kWarps; ++i) slot += sums[0][i], found += sums[1][i];

  const u64 base = origin * 64 - p.skew(b);
  for (u32 word = begin; word < end && slot < out.size; word += kWarp) {
    uint2 next = load_step(word + kWarp);
    slot += expand_step(out, b, slot, Step(words), base + word * 64, stages[warp]);
    words = next;
  }
  out.finish(b, found, block * kThreads + threadIdx.x, blocks_per_row * kThreads);
}

}  // namespace jaxkern::cuda::nonzero
