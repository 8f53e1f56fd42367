// The validated arguments of each kernel, the same on every platform.
//
// All arrays are dense and row-major. Outputs overlap no input, except where `init` or `dst` is
// the output itself.
#pragma once

#include "core/indices.h"
#include "core/reducers.h"
#include "core/scratch.h"

namespace jaxkern {

// Data is [batch, outer, length, shared, row], indices are [batch, count, shared], and what is read
// or written is [batch, outer, count, shared, row].
struct Extents {
  u64 batch, outer, length, count, shared, row;

  JK_INLINE u64 planes() const { return batch * outer; }
  // In each plane, position n * shared + s belongs to segment index[n, s] * shared + s.
  JK_INLINE u64 positions() const { return count * shared; }
  JK_INLINE u64 segments() const { return length * shared; }
};

// Positions and segment keys are 32-bit inside one sort. Element offsets are always 64-bit.
constexpr u64 kMaxPositions = (u64{1} << 31) - 1;
constexpr u64 kMaxKeys = (u64{1} << 32) - 1;
constexpr int kMaxRank = 32;

// indices[b, i, :] = the coordinates of the i-th nonzero of x[b], or fill[b, :] past the last one.
// count[b] = the number of nonzeros, which may exceed `size`.
struct NonzeroCall {
  const void* x;
  Element element;
  u64 batch, elements, size;
  int rank;
  u64 dims[kMaxRank];
  u32 index_size;
  const void* fill;
  bool fill_per_batch;
  void* indices;
  void* count;
  Scratch scratch;
};

// out[b, l, n, s, :] = x[b, l, indices[b, n, s], s, :], or `fill` for padding.
struct GatherCall {
  Extents extents;
  u32 element_size;
  const void* x;
  Indices indices;
  const void* fill;
  void* out;
};

// plan[b] = the stable order of ids[b], padding last, followed by segments + 1 offsets into it.
struct GroupCall {
  u64 batch, positions, segments;
  Indices ids;
  u32* plan;
  Scratch scratch;
};

// What update row q is. A source that is padding adds nothing.
enum class Terms {
  kPlain,     // updates[q, :]
  kGathered,  // updates[sources.rows[q], :]
  kWeighted,  // The same, times sources.weights[q, h] in each head h.
};

// Rows are 32-bit and weights have the accumulator type.
struct Sources {
  Indices rows;
  const void* weights = nullptr;
  u64 heads = 1;
};

// out[b, l, indices[b, n, s], s, :] = op(its initial value, updates[b, l, n, s, :] for every n).
//
// A caller can tamper with `plan` and lie with `sorted`, so kernels check what they read from both.
struct ScatterCall {
  Extents extents;
  Element element;
  Op op;
  bool sorted, deterministic;
  bool fresh;        // Every cell starts as *init, or as zero if that is null.
  const void* init;  // Otherwise the initial array, which may be `out`.
  Indices indices;
  const u32* plan;  // From a GroupCall, or null.
  const void* updates;
  Terms terms;
  Sources sources;
  void* out;
  u64 plane_rows;  // Rows between planes of `out`: extents.segments(), except in a piece.
  Scratch scratch;

  JK_INLINE bool fused() const { return terms == Terms::kGathered || terms == Terms::kWeighted; }
  JK_INLINE bool is_float_sum() const { return op == Op::kAdd && element.is_float(); }
  JK_INLINE u64 row_bytes() const { return extents.row * element.size; }
  JK_INLINE u64 out_row_bytes() const { return row_bytes() * (op == Op::kLogSumExp ? 2 : 1); }
  JK_INLINE u64 out_elements() const { return extents.planes() * plane_rows * extents.row; }
  JK_INLINE u64 plan_stride() const { return extents.positions() + extents.segments() + 1; }
  JK_INLINE u64 weight_bytes() const { return sources.heads * greater(element.size, 4u); }

  // What every cell of a fresh result starts as.
  template <class T>
  JK_INLINE T initial() const {
    return fresh && init ? *static_cast<const T*>(init) : T{};
  }
};

// `reduction` turns f32 or f64 rows into the Exponentials of each segment. Then `out` gets the
// softmax of each row, zero for padding, or with `logarithm` the logsumexp of each segment.
struct SoftmaxCall {
  ScatterCall reduction;
  bool logarithm;
  void* out;
};

// out[q, h] = the ordered sum over (k, f) of a[a_rows[q, k], h, f] * b[b_rows[q, k], h, f], in the
// accumulator type. A term with a padding row adds nothing but keeps its place.
struct EdgeDotCall {
  Element element;
  u64 edges, terms, heads, width;
  const void *a, *b;
  Indices a_rows, b_rows;
  void* out;
};

// out[b, :] = values[b], or zero if `values` is null.
struct FillCall {
  u32 element_size;
  u64 batch, elements;
  const void* values;
  void* out;
};

struct Interval {
  i64 begin, end;
};

// One array of a Copy2dCall, seen flat: row i of batch b starts at base + offsets[b] + i * stride.
struct Window {
  i64 elements, base, stride;
  Offsets offsets;

  JK_INLINE i64 start(u64 batch, u64 row) const {
    return base + offsets[batch] + i64(row) * stride;
  }
};

// out = dst, with `rows` rows of `cols` elements copied from src. Elements outside either array are
// skipped.
struct Copy2dCall {
  u32 element_size;
  u64 batch, rows, cols;
  Window to, from;
  bool src_per_batch;
  const void *dst, *src;
  void* out;

  // The part of one row that lies inside both arrays, in elements from `out` and `src`.
  struct Row {
    u64 to, from, count;
  };

  JK_INLINE Row row(u64 b, u64 i) const {
    i64 t = to.start(b, i), f = from.start(b, i);
    i64 begin = greater(i64{0}, -lesser(t, f));
    i64 end = lesser(i64(cols), lesser(to.elements - t, from.elements - f));
    if (begin >= end) return {0, 0, 0};
    return {b * to.elements + (t + begin), (src_per_batch ? b * from.elements : 0) + (f + begin),
            u64(end - begin)};
  }
};

// out[b, l, i, j] = x[b, l, i, j] on the kept side of diagonal k[b], else fill[b].
struct TriCall {
  u32 element_size;
  u64 batch, outer, rows, cols;
  bool upper;
  Offsets k;
  const void *x, *fill;
  void* out;

  JK_INLINE Interval kept(u64 b, u64 row) const {
    i64 split = clamp(i64(row) + k[b] + (upper ? 0 : 1), i64{0}, i64(cols));
    return upper ? Interval{split, i64(cols)} : Interval{0, split};
  }
};

}  // namespace jaxkern
