// Asks for cache lines before they are needed.
#pragma once

#include "core/tuning.h"

namespace jaxkern::cpu {

// Where a line should land. More requests can be under way at once for the second level.
enum class Cache { kFirst = 3, kSecond = 2 };

// The start of a row. The processor finds the rest of a long one by itself.
template <Cache kCache = Cache::kFirst>
JK_INLINE void prefetch_to_read(const void* row, u64 bytes) {
  for (u64 i = 0; i < lesser(bytes, tuning::cpu::kReadAheadBytes); i += tuning::cpu::kCacheLine) {
    __builtin_prefetch(advance(row, i), 0, int(kCache));
  }
}

// Stores wait for their lines in order, so even consecutive ones gain from this. It also takes the
// lines from other cores.
JK_INLINE void prefetch_to_write(const void* row, u64 bytes) {
  for (u64 i = 0; i < lesser(bytes, tuning::cpu::kWriteAheadBytes); i += tuning::cpu::kCacheLine) {
#if defined(__x86_64__)
    // Compilers emit prefetchw only with -mprfchw, though 64-bit processors without it skip it.
    asm volatile("prefetchw (%0)" : : "r"(advance(row, i)));
#else
    __builtin_prefetch(advance(row, i), 1);
#endif
  }
}

// Calls write(first, last) over stretches that cover out[0, count), asking each time for a later
// one that lies before `limit`.
template <class T, class Write>
JK_INLINE void write_ahead(const T* out, u64 count, const T* limit, Write&& write) {
  constexpr u64 kStretch = tuning::cpu::kStretchBytes / sizeof(T);
  constexpr u64 kAhead = tuning::cpu::kWriteAheadBytes / sizeof(T);
  if (count * sizeof(T) <= tuning::cpu::kCacheLine) return write(0, count);
  for (u64 first = 0; first < count; first += kStretch) {
    u64 last = lesser(first + kStretch, count);
    if (last + kAhead <= u64(limit - out)) {
      prefetch_to_write(out + first + kAhead, (last - first) * sizeof(T));
    }
    write(first, last);
  }
}

}  // namespace jaxkern::cpu
