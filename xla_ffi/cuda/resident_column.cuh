// What one block of resident.cu works on.
#pragma once

#include "cuda/device.cuh"

namespace jaxkern::cuda::resident {

extern __shared__ uint4 memory[];

struct Job {
  ScatterCall call;
  Divider row, outer, shared;
  u32 pack;       // Planes per block.
  u32 per_plane;  // 2^31 / positions, rounded up, if planes are packed.
};

template <class T>
struct Column {
  Indices indices;
  const T* updates;
  T* out;
  u32 positions, segments, stride;
  const Job& job;

  JK_DEVICE explicit Column(const Job& job) : stride(job.row.divisor()), job(job) {
    const Extents& e = job.call.extents;
    Division d = job.row(blockIdx.x);
    u64 plane = d.quotient * job.pack, planes = lesser<u64>(job.pack, e.planes() - plane);
    positions = planes * e.positions();
    segments = planes * e.segments();
    indices = job.call.indices.from(job.outer(plane).quotient * e.positions());
    updates =
        static_cast<const T*>(job.call.updates) + plane * e.positions() * stride + d.remainder;
    out = static_cast<T*>(job.call.out) + plane * e.segments() * stride + d.remainder;
  }

  // The segments of positions first + u * step, or `segments` for padding and past the end.
  template <int kCount>
  JK_DEVICE void load_keys(u32 first, u32 step, u32 (&keys)[kCount]) const {
    u32 bound = indices.bound, shared = job.shared.divisor();
    auto load = [&](const auto* ids) {
      JK_UNROLL
      for (int u = 0; u < kCount; ++u) {
        auto id = int(u * step) < int(positions - first) ? __ldg(ids + u * step) : bound;
        keys[u] = lesser<decltype(id)>(id, bound);
      }
    };
    indices.wide ? load(static_cast<const u64*>(indices.data) + first)
                 : load(static_cast<const u32*>(indices.data) + first);
    if (shared == 1 && job.pack == 1) return;
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      u32 p = first + u * step, index = keys[u] + __umulhi(2 * p, job.per_plane) * bound;
      if (shared != 1) index = index * shared + job.shared(p).remainder;
      keys[u] = keys[u] < bound ? index : segments;
    }
  }

  JK_DEVICE T update(u32 p) const { return updates[lesser(p, positions - 1) * stride]; }

  JK_DEVICE void prefetch_cells() const {
    constexpr u32 kPerLine = 128 / sizeof(T);
    for (u32 i = threadIdx.x * kPerLine; i < segments * stride - (stride - 1);
         i += kResidentThreads * kPerLine)
      prefetch_to_l2(out + i);
  }

  // Replaces each cell with change(segment, cell).
  template <class Change>
  JK_DEVICE void rewrite(Change change) const {
    constexpr int kCount = 8;
    for (u32 first = threadIdx.x; first < segments; first += kCount * kResidentThreads) {
      T cells[kCount];
      JK_UNROLL
      for (int u = 0; u < kCount; ++u)
        cells[u] = out[lesser(first + u * kResidentThreads, segments - 1) * stride];
      JK_UNROLL
      for (int u = 0; u < kCount; ++u) {
        u32 key = first + u * kResidentThreads;
        if (key < segments) out[key * stride] = change(key, cells[u]);
      }
    }
  }
};

}  // namespace jaxkern::cuda::resident
