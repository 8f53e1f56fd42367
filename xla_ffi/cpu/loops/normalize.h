// The last step of a softmax. Included by row_loops.cc alone.
#pragma once

#include "core/calls.h"
#include "core/softmax.h"
#include "cpu/loops/lanes.h"
#include "cpu/prefetch.h"

namespace jaxkern::cpu {
namespace {

template <class T>
__attribute__((noinline)) void softmax_each(const Exponentials<T>* __restrict found,
                                            const T* __restrict x, T* __restrict out, u64 count) {
  for_each_interleaved<T>(count, [=](u64 i) { out[i] = found[i].softmax(x[i]); });
}

// What each element needs is first laid beside it, so that narrow rows fill whole vectors.
template <class T>
void normalize_rows(const SoftmaxCall& call, u64 plane, u64 begin, u64 end) {
  constexpr u64 kBlock = tuning::cpu::kStretchBytes / sizeof(T), kAhead = 4 * kBlock, kChunk = 8;
  const Extents e = call.reduction.extents;
  const Indices ids = call.reduction.indices.from(plane / e.outer * e.count);
  auto* all = static_cast<const Exponentials<T>*>(call.reduction.out) + plane * e.length * e.row;
  const T* x = static_cast<const T*>(call.reduction.updates) + (plane * e.count + begin) * e.row;
  T* out = static_cast<T*>(call.out) + (plane * e.count + begin) * e.row;
  const T* const limit = out + (end - begin) * e.row;
  Exponentials<T> found[kBlock + kChunk];
  for (u64 p = begin, column = 0, filled = 0; out != limit;) {
    u64 id = ids[p], count = lesser(kChunk, e.row - column), at = id * e.row + column;
    if (u64 later = p + tuning::cpu::kPrefetchRows; later < end && ids.valid(ids[later])) {
      __builtin_prefetch(all + ids[later] * e.row + column);
    }
    if (ids.valid(id) && at + kChunk <= e.length * e.row) {
      memcpy(found + filled, all + at, kChunk * sizeof(*all));
    } else {
      for (u64 c = 0; c < count; ++c)
        found[filled + c] = ids.valid(id) ? all[at + c] : LogSumExp<T>::identity();
    }
    if ((column += count) == e.row) column = 0, ++p;
    if ((filled += count) < kBlock && p < end) continue;
    if (kAhead + filled <= u64(limit - out)) {
      prefetch_to_read(x + kAhead, filled * sizeof(T));
      prefetch_to_write(out + kAhead, filled * sizeof(T));
    }
    softmax_each(found, x, out, filled);
    x += filled;
    out += filled;
    filled = 0;
  }
}

void normalize(const SoftmaxCall& call, u64 plane, u64 begin, u64 end) {
  (call.reduction.element.size == 4 ? normalize_rows<float> : normalize_rows<double>)(call, plane,
                                                                                      begin, end);
}

}  // namespace
}  // namespace jaxkern::cpu
