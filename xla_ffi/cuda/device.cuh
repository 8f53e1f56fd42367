// Device helpers that several kernels share.
#pragma once

#include "core/calls.h"
#include "core/divider.h"
#include "cuda/launch.cuh"

#define JK_DEVICE __device__ __forceinline__

namespace jaxkern::cuda {

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;

// For launch bounds, which may not ask for more threads than a multiprocessor has.
constexpr int blocks_that_fit(int threads, int wanted) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return lesser(wanted, 1024 / threads);
#else
  return lesser(wanted, 1536 / threads);
#endif
}

JK_DEVICE u64 thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Item `u` of this thread, when each block takes kThreads * kItems consecutive ones.
template <int kItems>
JK_DEVICE u64 item_index(int u) {
  return u64(blockIdx.x) * (kThreads * kItems) + (u * kThreads + threadIdx.x);
}

// A thread for each of the `lanes` words of each row, found without dividing. Wide rows are cut
// into slabs of columns, which run one after another.
struct RowGrid {
  u64 rows, lanes;

  Grid launch_shape(u64 threads, u64 most_lanes = ~u64{0}, int rows_per_thread = 1) const {
    if (lanes == 0) return {0};
    u64 width = lesser(lanes, most_lanes);
    if (width > threads / 2)
      width = lanes % kWarp == 0 ? kWarp : ceil_div(lanes, ceil_div(lanes, threads / 2));
    dim3 block(width, threads / width);
    return {ceil_div(rows, block.y * rows_per_thread), block, 0, ceil_div(lanes, width)};
  }

  JK_DEVICE u64 row() const { return u64(blockIdx.x) * blockDim.y + threadIdx.y; }
  JK_DEVICE u64 lane() const {
    return u64(blockIdx.z * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
  }
  JK_DEVICE bool active() const { return row() < rows && lane() < lanes; }
};

template <class T>
JK_DEVICE T warp_sum(T value) {
  JK_UNROLL
  for (int step = 1; step < kWarp; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

JK_DEVICE u32 warp_inclusive_sum(u32 value, u32 lane) {
  JK_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    u32 earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += earlier;
  }
  return value;
}

// The lanes whose `digit`, of kBits bits, equals this lane's.
template <int kBits>
JK_DEVICE u32 lanes_with_same(u32 digit) {
  // At most six bits per byte: ptxas loads a byte's predicates at once, and fails if that takes all
  // seven of its registers.
  u32 lanes = kAllLanes, spread = digit + (digit >> 5) * 224;
  JK_UNROLL
  for (int bit = 0; bit < kBits; ++bit) {
    // Written out so that one predicate serves the vote and the inversion: half the instructions.
    asm volatile(
        "{ .reg .pred p; .reg .b32 t, v; and.b32 t, %1, %2; setp.ne.u32 p, t, 0;"
        "  vote.sync.ballot.b32 v, p, 0xffffffff; selp.b32 t, 0, -1, p;"
        "  xor.b32 v, v, t; and.b32 %0, %0, v; }"
        : "+r"(lanes)
        : "r"(spread), "r"(1u << (bit < 5 ? bit : bit + 3)));
  }
  return lanes;
}

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

template <int kBytes>
using RawWord = std::conditional_t<
    kBytes == 1, unsigned char,
    std::conditional_t<
        kBytes == 2, unsigned short,
        std::conditional_t<kBytes == 4, unsigned, std::conditional_t<kBytes == 8, uint2, uint4>>>>;

// One access, of up to 16 bytes, whatever the members of `T`.
template <class T>
JK_DEVICE T load_word(const void* from) {
  return bit_cast<T>(*static_cast<const RawWord<sizeof(T)>*>(from));
}

// Undefined unless `wanted`. As a branch, the compiler would move the load next to its use, where
// it could not overlap others.
template <class T>
JK_DEVICE T load_word_if(bool wanted, const void* from) {
  uint4 w;
  u32 flag = wanted;
#define JK_LOAD(instruction)                                                                    \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.nc." instruction ", [%5]; }" \
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)                                     \
               : "r"(flag), "l"(from))
  if constexpr (sizeof(T) == 16) JK_LOAD("v4.u32 {%0, %1, %2, %3}");
  if constexpr (sizeof(T) == 8) JK_LOAD("v2.u32 {%0, %1}");
  if constexpr (sizeof(T) == 4) JK_LOAD("u32 %0");
  if constexpr (sizeof(T) == 2) JK_LOAD("u16 %0");
  if constexpr (sizeof(T) == 1) JK_LOAD("u8 %0");
#undef JK_LOAD
  T word;
  memcpy(&word, &w, sizeof(T));
  return word;
}

template <class T>
JK_DEVICE void store_word(void* to, T value) {
  *static_cast<RawWord<sizeof(T)>*>(to) = bit_cast<RawWord<sizeof(T)>>(value);
}

// The same for any `T`, in words as wide as its alignment.
template <class T>
JK_DEVICE T load_words_if(bool wanted, const T* from) {
  using Word = RawWord<alignof(T)>;
  Word words[sizeof(T) / sizeof(Word)];
  JK_UNROLL
  for (int i = 0; i < sizeof(T) / sizeof(Word); ++i) {
    words[i] = load_word_if<Word>(wanted, reinterpret_cast<const Word*>(from) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
JK_DEVICE void store_words(T* to, T value) {
  using Word = RawWord<alignof(T)>;
  Word words[sizeof(T) / sizeof(Word)];
  memcpy(words, &value, sizeof(T));
  JK_UNROLL
  for (int i = 0; i < sizeof(T) / sizeof(Word); ++i) reinterpret_cast<Word*>(to)[i] = words[i];
}

JK_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// For data that should not push a table out of the cache.
template <class T>
JK_DEVICE T load_streaming(const void* from) {
  return bit_cast<T>(__ldcs(static_cast<const RawWord<sizeof(T)>*>(from)));
}

template <class T>
JK_DEVICE void store_streaming(void* to, T value) {
  __stcs(static_cast<RawWord<sizeof(T)>*>(to), bit_cast<RawWord<sizeof(T)>>(value));
}

// A word filled with the element of `size` bytes at `value`, or with zeros if that is null.
template <class Word>
JK_DEVICE Word splat(const void* value, u32 size) {
  u64 low = !value      ? 0
            : size == 1 ? *static_cast<const u8*>(value) * 0x0101010101010101u
            : size == 2 ? *static_cast<const u16*>(value) * 0x0001000100010001u
            : size == 4 ? *static_cast<const u32*>(value) * 0x0000000100000001u
                        : *static_cast<const u64*>(value);
  if constexpr (sizeof(Word) == 16) {
    return bit_cast<Word>(
        Word16{low, value && size == 16 ? static_cast<const u64*>(value)[1] : low});
  } else {
    return Word(low);
  }
}

// From a row of [batch, outer, count, shared] to its index and its row of the indexed array.
class RowMap {
 public:
  struct Place {
    u64 entry;  // In the indices.
    u64 base;   // The row that index 0 would name.
  };

  RowMap(const Extents& e, u64 plane_rows)
      : positions_(e.positions()),
        outer_(e.outer),
        shared_(e.shared),
        plane_rows_(plane_rows),
        flat_(e.planes() == 1 && e.shared == 1) {}

  JK_DEVICE bool is_flat() const { return flat_; }

  JK_DEVICE Place place(u64 row) const {
    if (flat_) return {row, 0};
    Division d = positions_(row);
    return {outer_(d.quotient).quotient * positions_.divisor() + d.remainder,
            d.quotient * plane_rows_ + shared_(d.remainder).remainder};
  }

  JK_DEVICE u64 row(Place place, u64 index) const { return place.base + index * shared_.divisor(); }

 private:
  Divider positions_, outer_, shared_;
  u64 plane_rows_;
  bool flat_;
};

}  // namespace jaxkern::cuda
