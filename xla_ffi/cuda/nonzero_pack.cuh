// The first half of nonzero: packs elements to bits, and counts them by warp and by block.
#pragma once

#include "cuda/device.cuh"

namespace jaxkern::cuda::nonzero {

constexpr int kWarps = kThreads / kWarp;

// Rows are read in aligned 16-byte vectors, so bit 0 of a row stands for the element `skew` places
// before its first.
struct Packed {
  const void* x;
  u64 elements, mask;
  u32 element_size;
  u64 words;   // Per row.
  u64 span;    // Words per warp.
  u32 chunks;  // Blocks per row.
  u64* bits;
  u32 *chunk_counts, *warp_counts;

  JK_DEVICE u32 skew(u64 b) const {
    return u32(reinterpret_cast<u64>(x) + b * elements * element_size) % 16 / element_size;
  }
};

template <class T>
JK_DEVICE u32 vector_bits(uint4 vector, u64 mask) {
  u32 bits = 0;
  if constexpr (sizeof(T) == 1) {
    u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
    JK_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Carry any set bit of a byte to its top, then collect the four tops by multiplying.
      u32 w = words[i] & u32(mask), tops = (((w & 0x7f7f7f7fu) + 0x7f7f7f7fu) | w) & 0x80808080u;
      bits |= tops * 0x00204081u >> 28 << (4 * i);
    }
  } else {
    auto elements = bit_cast<Vector<T, 16 / sizeof(T)>>(vector);
    JK_UNROLL
    for (int i = 0; i < 16 / sizeof(T); ++i) bits |= u32(has_magnitude(elements.at[i], mask)) << i;
  }
  return bits;
}

// The vector whose first element is row[first], with zeros for what lies outside the row.
template <class T>
JK_DEVICE u32 edge_bits(const T* row, i64 first, i64 elements, u64 mask) {
  constexpr int kCount = 16 / sizeof(T);
  if (first >= 0 && first + kCount <= elements)
    return vector_bits<T>(load_word<uint4>(row + first), mask);
  u32 bits = 0;
  for (i64 i = greater(first, i64{0}); i < lesser(first + kCount, elements); ++i) {
    bits |= u32(has_magnitude(row[i], mask)) << (i - first);
  }
  return bits;
}

template <class T>
JK_DEVICE void pack_chunk(const Packed& p) {
  constexpr int kCount = 16 / sizeof(T), kPerWord = 64 / kCount;
  constexpr int kLanesPerStore = kCount < 8 ? 8 / kCount : 1;
  using Stored = std::conditional_t<kCount == 16, u16, u8>;
  __shared__ u32 counts[kWarps];
  u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  u64 b = blockIdx.x / p.chunks, first_word = (u64(blockIdx.x % p.chunks) * kWarps + warp) * p.span;
  const T* row = static_cast<const T*>(p.x) + b * p.elements;
  Stored* stored = reinterpret_cast<Stored*>(p.bits + b * p.words);
  i64 skew = p.skew(b), end = lesser(first_word + p.span, p.words) * kPerWord;
  u32 count = 0;
  for (i64 v = first_word * kPerWord; v < end; v += kMovesInFlight * kWarp) {
    u32 bits[kMovesInFlight];
    i64 first = v * kCount - skew;
    if (first >= 0 && first + kMovesInFlight * kWarp * kCount <= i64(p.elements)) {
      uint4 vectors[kMovesInFlight];
      JK_UNROLL
      for (int u = 0; u < kMovesInFlight; ++u) {
        vectors[u] = __ldcs(reinterpret_cast<const uint4*>(row + first) + u * kWarp + lane);
      }
      JK_UNROLL
      for (int u = 0; u < kMovesInFlight; ++u) bits[u] = vector_bits<T>(vectors[u], p.mask);
    } else {
      JK_UNROLL
      for (int u = 0; u < kMovesInFlight; ++u) {
        bits[u] = edge_bits(row, first + (u * kWarp + lane) * kCount, p.elements, p.mask);
      }
    }
    JK_UNROLL
    for (int u = 0; u < kMovesInFlight; ++u) {
      i64 mine = v + u * kWarp + lane;
      if (mine < end) count += __popc(bits[u]);
      JK_UNROLL
      for (int step = 1; step < kLanesPerStore; step *= 2) {
        bits[u] |= __shfl_down_sync(kAllLanes, bits[u], step) << (step * kCount);
      }
      if (mine < end && lane % kLanesPerStore == 0) stored[u64(mine) / kLanesPerStore] = bits[u];
    }
  }
  count = warp_sum(count);
  if (lane == 0) p.warp_counts[u64(blockIdx.x) * kWarps + warp] = counts[warp] = count;
  __syncthreads();
  if (warp != 0) return;
  count = warp_sum(lane < kWarps ? counts[lane] : 0);
  if (lane == 0) p.chunk_counts[blockIdx.x] = count;
}

}  // namespace jaxkern::cuda::nonzero
