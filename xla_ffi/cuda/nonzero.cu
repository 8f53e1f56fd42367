// One kernel packs elements to bits and counts them; a second lists the set bits and pads. The
// counts before a span of a row say where its output starts.
#include "cuda/nonzero_expand.cuh"

namespace jaxkern::cuda {
namespace nonzero {
namespace {

template <class T>
__global__ __launch_bounds__(kThreads) void pack(Packed p) {
  pack_chunk<T>(p);
}

__global__ __launch_bounds__(kThreads) void expand(Packed p, const __grid_constant__ Output out,
                                                   u32 blocks_per_row, u32 split) {
  // Backwards, since the bits that were packed last are still in the cache.
  expand_chunk(p, out, gridDim.x - 1 - blockIdx.x, blocks_per_row, split);
}

// Rows of one chunk, in one launch.
template <class T>
__global__ __launch_bounds__(kThreads) void pack_and_expand(Packed p,
                                                            const __grid_constant__ Output out) {
  pack_chunk<T>(p);
  __syncthreads();
  expand_chunk(p, out, blockIdx.x, 1, 0);
}

// Short rows, in one launch and without scratch: a warp per row. Warps past the first in a row only
// count and pad.
template <class T>
__global__ __launch_bounds__(kThreads) void find_in_short_rows(const T* x, u64 batch, u32 elements,
                                                               u64 mask, Divider warps_per_row,
                                                               const __grid_constant__ Output out) {
  constexpr int kItems = 8;
  Division d = warps_per_row(thread_index() / kWarp);
  u64 b = d.quotient;
  if (b >= batch) return;
  u32 lane = threadIdx.x % kWarp, found = 0;
  for (u32 start = 0; start < elements; start += kItems * kWarp) {
    T values[kItems];
    JK_UNROLL
    for (int u = 0; u < kItems; ++u) {
      values[u] = x[b * elements + lesser(start + u * kWarp + lane, elements - 1)];
    }
    JK_UNROLL
    for (int u = 0; u < kItems; ++u) {
      u32 i = start + u * kWarp + lane;
      bool hit = i < elements && has_magnitude(values[u], mask);
      u32 hits = __ballot_sync(kAllLanes, hit), slot = found + __popc(hits & ((1u << lane) - 1));
      if (hit && d.remainder == 0 && slot < out.size) out.write(b, slot, i);
      found += __popc(hits);
    }
  }
  out.finish(b, found, d.remainder * kWarp + lane, warps_per_row.divisor() * kWarp);
}

}  // namespace
}  // namespace nonzero

void run(Stream stream, const NonzeroCall& call) {
  using namespace nonzero;
  if (call.batch == 0) return;
  Output out(call);
  u64 mask = magnitude_mask(call.element);
  u64 most_chunks = ceil_div(multiprocessors() * kNonzeroChunksPerSm, call.batch);
  u64 padders =
      clamp(ceil_div(call.size * call.rank, kNonzeroPaddingPerBlock), u64{1}, most_chunks);
  with_word(call.element.size, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (call.elements <= kNonzeroWarpRow) {
      u64 warps = padders == 1 ? 1 : padders * kWarps;
      return launch(stream, find_in_short_rows<T>, Grid::covering(call.batch * warps * kWarp),
                    static_cast<const T*>(call.x), call.batch, u32(call.elements), mask,
                    Divider(warps), out);
    }
    Packed p{call.x, call.elements, mask, sizeof(T),
             ceil_div(call.elements + 16 / sizeof(T) - 1, 64)};
    bool alone = greater(call.elements * sizeof(T), call.size * call.rank) <= kNonzeroOneBlock;
    // A chunk's count must fit 32 bits.
    p.span = lesser(round_up(ceil_div(p.words, (alone ? 1 : most_chunks) * kWarps), kWarp),
                    u64{1} << 22);
    p.chunks = ceil_div(p.words, p.span * kWarps);
    Scratch scratch = call.scratch;
    p.bits = scratch.take<u64>(call.batch * p.words);
    p.chunk_counts = scratch.take<u32>(call.batch * p.chunks);
    p.warp_counts = scratch.take<u32>(call.batch * p.chunks * kWarps);
    if (alone) return launch(stream, pack_and_expand<T>, {call.batch}, p, out);
    launch(stream, pack<T>, {call.batch * p.chunks}, p);
    // Memory takes a large result faster if it is written nearly in order, by short-lived warps.
    u64 span_bytes = call.size * call.rank * call.index_size / (u64{p.chunks} * kWarps);
    u64 ways = lesser(span_bytes / kNonzeroWarpBytes, lesser<u64>(p.span / kWarp, kWarps));
    u32 split = bit_width(ways / 2), blocks = greater<u64>(p.chunks << split, padders);
    launch(stream, expand, {call.batch * blocks}, p, out, blocks, split);
  });
}

}  // namespace jaxkern::cuda
