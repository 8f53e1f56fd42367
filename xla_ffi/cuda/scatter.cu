// Chooses how a scatter runs.
#include "core/pieces.h"
#include "cuda/segments.cuh"

namespace jaxkern::cuda {
namespace {

// The last position of each segment writes its row.
template <class Word>
__global__ __launch_bounds__(kThreads) void overwrite_rows(ScatterCall call, Segments segments,
                                                           RowGrid grid, Divider positions,
                                                           Divider outer) {
  if (!grid.active()) return;
  Division row = positions(grid.row());
  u64 plane = row.quotient, b = outer(plane).quotient;
  u32 p = row.remainder, key = segments.key_at(b, p), position = segments.position_at(b, p);
  if (key == Segments::kNone || position >= segments.positions) return;
  if (p + 1 < segments.positions && segments.key_at(b, p + 1) == key) return;
  u64 from = (plane * segments.positions + position) * grid.lanes + grid.lane();
  u64 to = (plane * call.plane_rows + key) * grid.lanes + grid.lane();
  store_word(static_cast<Word*>(call.out) + to,
             load_word<Word>(static_cast<const Word*>(call.updates) + from));
}

void overwrite(Stream stream, const ScatterCall& call, const Segments& segments) {
  const Extents& e = call.extents;
  with_word(common_word(call.row_bytes(), call.updates, call.out), [&](auto tag) {
    using Word = typename decltype(tag)::type;
    RowGrid grid{e.planes() * e.positions(), call.row_bytes() / sizeof(Word)};
    launch(stream, overwrite_rows<Word>, grid.launch_shape(kThreads), call, segments, grid,
           Divider(e.positions()), Divider(e.outer));
  });
}

bool prefers_atomics(const ScatterCall& call) {
  const Extents& e = call.extents;
  bool ordered = call.is_float_sum() && call.deterministic;
  if (ordered || call.op == Op::kSet || call.fused() || call.element.size < 4) return false;
  if (e.planes() * e.positions() * e.row <= kAtomicElements) return true;
  return !call.plan && !call.sorted && call.row_bytes() <= kAtomicRowBytes;
}

}  // namespace

void run(Stream stream, const ScatterCall& whole) {
  ScatterCall call = whole;
  const Extents& e = call.extents;
  if (call.out_elements() == 0) return;
  bool resident = fits_shared_memory(call), atomics = prefers_atomics(call);
  if (!call.fresh) copy(stream, call.out, call.init, call.out_elements() * call.element.size);
  if (!resident && !atomics && try_sum_in_one_launch(stream, call)) return;
  if (call.fresh && (resident || atomics || call.op == Op::kSet || fills_first(call))) {
    run(stream, FillCall{call.element.size, 1, call.out_elements(), call.init, call.out});
    call.fresh = false;
  }
  if (e.count == 0) return;
  if (resident) return scatter_in_shared_memory(stream, call);
  if (atomics) return reduce_atomically(stream, call);
  const u32* only_if = try_sum_in_buckets(stream, call);
  for_each_piece(call, [&](ScatterCall piece) {
    Segments segments = find_segments(stream, piece, only_if);
    piece.op == Op::kSet ? overwrite(stream, piece, segments)
                         : reduce_segments(stream, piece, segments);
  });
}

}  // namespace jaxkern::cuda
