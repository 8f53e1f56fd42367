// Finds the segments of a scatter from a plan, from sorted ids, or by sorting.
#include "core/pieces.h"
#include "cuda/segments.cuh"
#include "cuda/sort.h"

namespace jaxkern::cuda {
namespace {

// Each position compares itself with the next. The ranges start out empty. Sorted ids index at most
// 2^31 - 1 segments, so no piece covers only part of them.
template <class Id>
__global__ __launch_bounds__(kThreads) void mark_sorted_ranges(const Id* ids, u32 total,
                                                               Divider positions, u32 segments,
                                                               u32* firsts, u32* ends) {
  constexpr u32 kCount = kMovesInFlight;
  const u32 first = thread_index() * kCount, length = positions.divisor();
  if (first >= total) return;
  u32 key[kCount + 1];
  JK_UNROLL
  for (u32 u = 0; u <= kCount; ++u)
    key[u] = lesser<Id>(ids[lesser(first + u, total - 1)], segments);
  u32 entry = total == length ? 0 : positions(first).quotient, p = first - entry * length;
  JK_UNROLL
  for (u32 u = 0; u < kCount; ++u) {
    bool last = ++p == length;
    if (first + u < total && (last || key[u] != key[u + 1])) {
      if (key[u] < segments) ends[entry * segments + key[u]] = p;
      if (key[u + 1] < segments && !last) firsts[entry * segments + key[u + 1]] = p;
    }
    if (last) ++entry, p = 0;
  }
}

// Copies one plane of sources, and of weights with one head, into sorted order.
__global__ __launch_bounds__(kThreads) void arrange_sources(Segments segments, Sources from,
                                                            u32* rows, u32* weights) {
  u32 position[kMovesInFlight], row[kMovesInFlight], weight[kMovesInFlight];
  JK_UNROLL
  for (int u = 0; u < kMovesInFlight; ++u) {
    position[u] =
        __ldcs(segments.order + lesser<u64>(item_index<kMovesInFlight>(u), segments.positions - 1));
  }
  JK_UNROLL
  for (int u = 0; u < kMovesInFlight; ++u) {
    bool valid = position[u] < segments.positions;
    row[u] = valid ? static_cast<const u32*>(from.rows.data)[position[u]] : ~0u;
    weight[u] = valid && weights ? static_cast<const u32*>(from.weights)[position[u]] : 0;
  }
  JK_UNROLL
  for (int u = 0; u < kMovesInFlight; ++u) {
    u64 p = item_index<kMovesInFlight>(u);
    if (p >= segments.positions) return;
    rows[p] = row[u];
    if (weights) weights[p] = weight[u];
  }
}

// Scattered reads of many sources are cheaper before the table competes with them for the cache.
void arrange_if_large(Stream stream, ScatterCall& call, Segments& s) {
  bool weighted = call.terms == Terms::kWeighted;
  if (s.arranged || !call.fused() || call.extents.planes() != 1 || s.positions < kArrangedEdges)
    return;
  if (weighted && (call.sources.heads != 1 || call.element.size == 8)) return;
  u32* rows = call.scratch.take<u32>(u64{s.positions} * (weighted ? 2 : 1));
  u32* weights = weighted ? rows + s.positions : nullptr;
  launch(stream, arrange_sources, Grid::covering(s.positions, kMovesInFlight), s, call.sources,
         rows, weights);
  call.sources.rows.data = rows;
  call.sources.weights = weights;
  s.arranged = true;
}

}  // namespace

Segments find_segments(Stream stream, ScatterCall& call, const u32* only_if) {
  const Extents& e = call.extents;
  Segments s{u32(e.positions()), u32(e.segments())};
  s.ids = call.indices;
  s.only_if = only_if;
  if (call.plan) {
    s.order = call.plan;
    s.order_stride = s.range_stride = call.plan_stride();
    s.firsts = call.plan + e.positions();
    s.ends = s.firsts + 1;
  } else if (call.sorted) {
    u64 count = e.batch * e.segments(), total = e.batch * e.positions();
    u32* ranges = call.scratch.take<u32>(2 * count);
    run(stream, FillCall{4, 1, 2 * count, nullptr, ranges});
    auto mark = [&](auto id) {
      using Id = decltype(id);
      launch(stream, mark_sorted_ranges<Id>, Grid::covering(total, kMovesInFlight),
             static_cast<const Id*>(call.indices.data), u32(total), Divider(e.positions()), s.count,
             ranges, ranges + count);
    };
    call.indices.wide ? mark(u64{}) : mark(u32{});
    s.arranged = true;
    s.firsts = ranges;
    s.ends = ranges + count;
    s.range_stride = e.segments();
  } else {
    // A source, or a row of four bytes, costs no more to sort than its position.
    bool carry =
        e.outer == 1 && (call.fused() ? call.terms == Terms::kGathered : call.row_bytes() == 4);
    const void*& values = call.fused() ? call.sources.rows.data : call.updates;
    Sorted sorted = sort(stream,
                         {call.indices, e.batch, e.positions(), e.shared, e.segments(),
                          carry ? static_cast<const u32*>(values) : nullptr,
                          call.op != Op::kSet && !is_sparse(call), nullptr, only_if},
                         call.scratch);
    if (carry) values = sorted.payload;
    s.arranged = carry;
    s.order = carry ? nullptr : sorted.payload;
    s.order_stride = e.positions();
    s.keys = sorted.keys;
    s.firsts = sorted.firsts;
    s.ends = sorted.ends;
    s.range_stride = e.segments();
  }
  arrange_if_large(stream, call, s);
  return s;
}

}  // namespace jaxkern::cuda
