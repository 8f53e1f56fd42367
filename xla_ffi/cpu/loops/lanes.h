// Loops in the shapes that the compiler vectorises well. Included by row_loops.cc alone.
#pragma once

#include "core/softmax.h"

namespace jaxkern::cpu {
namespace {

#if defined(__AVX512F__)
constexpr u64 kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr u64 kVectorBytes = 32;
#else
constexpr u64 kVectorBytes = 16;
#endif

// Calls visit(c) for each column of a tile. The inner loop becomes one vector operation and the
// outer one is unrolled, so an array indexed by `c` can live in registers.
template <class T, u64 kWidth, class Visit>
JK_INLINE void for_each_column(Visit&& visit) {
  constexpr u64 kLanes = lesser(kWidth, kVectorBytes / sizeof(T));
#pragma GCC unroll 16
  for (u64 first = 0; first < kWidth; first += kLanes) {
#pragma GCC unroll 1
    for (u64 lane = 0; lane < kLanes; ++lane) visit(first + lane);
  }
}

// Calls visit(i) for i in [0, count), four vectors at a time. Where a visit is a long chain of
// dependent operations, this lets the chains overlap.
template <class T, class Visit>
JK_INLINE void for_each_interleaved(u64 count, Visit&& visit) {
  constexpr u64 kGroup = 4 * kVectorBytes / sizeof(T);
  u64 first = 0;
  for (; first + kGroup <= count; first += kGroup) {
#pragma GCC unroll 64
    for (u64 i = 0; i < kGroup; ++i) visit(first + i);
  }
  for (u64 i = first; i < count; ++i) visit(i);
}

template <class T>
__attribute__((noinline)) void exponentiate(T* values, u64 count) {
  for_each_interleaved<T>(count, [=](u64 i) { values[i] = exponential(values[i]); });
}

}  // namespace
}  // namespace jaxkern::cpu
