// Helpers for loops over rows of raw bytes and over their indices.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/dispatch.h"
#include "core/indices.h"

namespace jaxkern::cpu {

// Calls `visit` with `bytes`, as a constant where that turns memcpy into a few moves.
template <class Visit>
void with_row_bytes(u64 bytes, Visit&& visit) {
  if (bytes == 1) return visit(std::integral_constant<u64, 1>{});
  if (bytes == 2) return visit(std::integral_constant<u64, 2>{});
  if (bytes == 4) return visit(std::integral_constant<u64, 4>{});
  if (bytes == 8) return visit(std::integral_constant<u64, 8>{});
  if (bytes == 12) return visit(std::integral_constant<u64, 12>{});
  if (bytes == 16) return visit(std::integral_constant<u64, 16>{});
  if (bytes == 32) return visit(std::integral_constant<u64, 32>{});
  if (bytes == 64) return visit(std::integral_constant<u64, 64>{});
  visit(bytes);
}

// A short row of a size that is not constant is two overlapping moves, which cost less than a call.
template <class Bytes>
JK_INLINE void copy_row(void* to, const void* from, Bytes bytes) {
  if constexpr (std::is_integral_v<Bytes>) {
    auto both_ends = [&](u64 word) {
      memcpy(to, from, word);
      memcpy(advance(to, bytes - word), advance(from, bytes - word), word);
    };
    if (bytes >= 2 && bytes < 4) return both_ends(2);
    if (bytes >= 4 && bytes < 8) return both_ends(4);
    if (bytes >= 8 && bytes < 16) return both_ends(8);
    if (bytes >= 16 && bytes < 32) return both_ends(16);
  }
  memcpy(to, from, bytes);
}

// Writes `count` copies of the element at `value`.
__attribute__((noinline)) inline void fill_elements(void* out, u64 count, u32 size,
                                                    const void* value) {
  with_word(size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    T element;
    memcpy(&element, value, sizeof(T));
    std::fill_n(static_cast<T*>(out), count, element);
  });
}

// Visits positions [begin, end) of one batch entry as visit(position, segment), or as
// skip(position) if the index is out of range.
template <class Visit, class Skip>
JK_INLINE void for_each_index(Indices indices, u64 shared, u64 begin, u64 end, Visit&& visit,
                              Skip&& skip) {
  if (shared == 1 && !indices.wide && indices.origin == 0) {
    auto* ids = static_cast<const u32*>(indices.data);
#pragma GCC unroll 4
    for (u64 p = begin; p < end; ++p) {
      u64 id = ids[p];
      __builtin_expect(indices.valid(id), 1) ? visit(p, id) : skip(p);
    }
    return;
  }
  for (u64 p = begin, s = begin % shared; p < end; ++p, s = s + 1 == shared ? 0 : s + 1) {
    u64 index = indices[p];
    indices.valid(index) ? visit(p, index * shared + s) : skip(p);
  }
}

// The same, with `padding` as the segment of an index that is out of range.
template <class Visit>
JK_INLINE void for_each_key(Indices indices, u64 shared, u64 padding, u64 begin, u64 end,
                            Visit&& visit) {
  for_each_index(indices, shared, begin, end, visit, [&](u64 p) { visit(p, padding); });
}

}  // namespace jaxkern::cpu
