// Chooses between streaming and grouping, and shares the segments among threads.
#include <vector>

#include "core/pieces.h"
#include "core/softmax.h"
#include "cpu/group.h"
#include "cpu/instruction_set.h"
#include "cpu/kernels.h"
#include "cpu/overwrite.h"
#include "cpu/stream.h"

namespace jaxkern::cpu {
namespace {

// Cuts the segments into ranges with similar numbers of rows to read and write. The ranges cover
// every segment once even if the offsets are garbage.
std::vector<u64> balance(const Segments& segments, u64 parts) {
  std::vector<u64> cuts(parts + 1, segments.count);
  cuts[0] = 0;
  for (u64 part = 1; part < parts; ++part) {
    u64 goal = cut(segments.positions + segments.count, parts, part);
    u64 low = cuts[part - 1], high = segments.count;
    while (low < high) {
      u64 middle = (low + high) / 2;
      if (segments.offsets[middle] + middle < goal) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    cuts[part] = low;
  }
  return cuts;
}

void reduce_segments(const Pool& pool, const ScatterCall& call, const Segments& segments) {
  u64 outer = call.extents.outer, bytes = (segments.positions + segments.count) * call.row_bytes();
  u64 parts = ceil_div(pool.tasks_for(outer * bytes), outer);
  std::vector<u64> cuts = balance(segments, parts);
  // A long segment can make one part far larger than the rest, so the largest starts first.
  auto rows = [&](u64 part) {
    return segments.offsets[cuts[part + 1]] - segments.offsets[cuts[part]];
  };
  u64 largest = 0;
  for (u64 part = 1; part < parts; ++part) largest = rows(part) > rows(largest) ? part : largest;
  pool.for_ranges(outer * parts, bytes, [&](u64 begin, u64 end) {
    for (u64 task = begin; task < end; ++task) {
      u64 part = (task / outer + largest) % parts;
      row_loops().reduce(call, segments, task % outer, cuts[part], cuts[part + 1]);
    }
  });
}

bool streams(const ScatterCall& call) {
  if (call.op == Op::kLogSumExp || call.fused()) return false;
  return call.op == Op::kSet || call.extents.row <= tuning::cpu::kStreamRow;
}

void scatter_entry(const Pool& pool, const ScatterCall& call) {
  if (call.op == Op::kSet) return overwrite_rows(pool, call);
  if (streams(call) && reduce_narrow_rows(pool, call)) return;
  reduce_segments(pool, call, find_segments(pool, call));
}

void scatter_entries(const Pool& pool, const ScatterCall& call) {
  const Extents& e = call.extents;
  u64 rows = e.outer * (e.positions() + (call.fresh ? e.segments() : 0));
  for_each_piece(call, [&](const ScatterCall& piece) {
    for_each_batch(pool, piece.extents.batch, rows * (call.row_bytes() + 4), piece.scratch,
                   [&](const Pool& inner, u64 b, Scratch scratch) {
                     ScatterCall entry = batch_range(piece, b, 1);
                     entry.scratch = scratch;
                     scatter_entry(inner, entry);
                   });
  });
}

template <class T>
void take_logarithms(const SoftmaxCall& call, u64 begin, u64 end) {
  auto* found = static_cast<const Exponentials<T>*>(call.reduction.out);
  for (u64 i = begin; i < end; ++i) static_cast<T*>(call.out)[i] = found[i].logsumexp();
}

}  // namespace

void run(const Pool& pool, const ScatterCall& whole) {
  ScatterCall call = whole;
  if (call.out_elements() == 0) return;
  if (!call.fresh) {
    copy(pool, call.out, call.init, call.out_elements() * call.element.size);
  } else if (streams(call) || fills_first(call)) {
    run(pool, FillCall{call.element.size, 1, call.out_elements(), call.init, call.out});
    call.fresh = false;
  }
  if (call.extents.count != 0) scatter_entries(pool, call);
}

void run(const Pool& pool, const SoftmaxCall& call) {
  const ScatterCall& reduction = call.reduction;
  const Extents& e = reduction.extents;
  if (reduction.out_elements() != 0) scatter_entries(pool, reduction);
  if (call.logarithm) {
    return pool.for_ranges(reduction.out_elements(), 64, [&](u64 begin, u64 end) {
      (reduction.element.size == 4 ? take_logarithms<float> : take_logarithms<double>)(call, begin,
                                                                                       end);
    });
  }
  pool.for_ranges(e.planes() * e.count, 4 * reduction.row_bytes(), [&](u64 begin, u64 end) {
    for_each_row(begin, end, e.count, [&](u64 plane, u64 first, u64 last) {
      row_loops().normalize(call, plane, first, last);
    });
  });
}

void run(const Pool& pool, const EdgeDotCall& call) {
  u64 bytes = 2 * call.terms * call.width * call.element.size + 4;
  pool.for_ranges(call.edges * call.heads, bytes,
                  [&](u64 begin, u64 end) { row_loops().edge_dot(call, begin, end); });
}

}  // namespace jaxkern::cpu
