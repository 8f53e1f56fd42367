// Scatters of narrow rows whose destination fits in shared memory, as with an index per element
// along the last axis. A block updates one column of one plane, or of a few small ones, in place
// and with no global sort.
#include "cuda/resident_sum.cuh"
#include "cuda/segments.cuh"

namespace jaxkern::cuda {
namespace resident {
namespace {

// The last position to name a cell wins it.
template <class Word>
struct Overwrite {
  using T = Word;
  using Acc = u32;
};

template <class Reducer>
using Slot = std::conditional_t<sizeof(typename Reducer::Acc) == 8, unsigned long long, u32>;

// Integer sums, minima, maxima and overwrites, which all start from zero and take any order.
template <class Reducer>
__global__ __launch_bounds__(
    kResidentThreads,
    blocks_that_fit(kResidentThreads,
                    kResidentBlocksPerSm)) void scatter_resident(const __grid_constant__ Job job,
                                                                 Reducer reducer) {
  using T = typename Reducer::T;
  constexpr bool kOverwrite = std::is_same_v<Reducer, Overwrite<T>>;
  constexpr int kCount = 8;
  Column<T> column(job);
  auto* slots = reinterpret_cast<Slot<Reducer>*>(memory);
  for (u32 key = threadIdx.x; key < column.segments; key += kResidentThreads) slots[key] = 0;
  __syncthreads();
  for (u32 first = threadIdx.x; first < column.positions; first += kCount * kResidentThreads) {
    u32 keys[kCount];
    T updates[kCount];
    JK_UNROLL
    for (int u = 0; u < kCount && !kOverwrite; ++u)
      updates[u] = column.update(first + u * kResidentThreads);
    column.load_keys(first, kResidentThreads, keys);
    JK_UNROLL
    for (int u = 0; u < kCount; ++u) {
      if (keys[u] == column.segments) continue;
      if constexpr (kOverwrite) {
        atomicMax(slots + keys[u], first + u * kResidentThreads + 1);
      } else if constexpr (std::is_same_v<Reducer, Sum<T>>) {
        atomicAdd(slots + keys[u], Slot<Reducer>(updates[u]));
      } else {
        atomicMax(slots + keys[u], Slot<Reducer>(reducer.load(updates[u])));
      }
    }
  }
  __syncthreads();
  column.rewrite([&](u32 key, T cell) {
    if constexpr (kOverwrite) {
      u32 last = slots[key];
      T update = load_word_if<T>(last != 0, column.updates + (last - 1) * column.stride);
      return last != 0 ? update : cell;
    } else {
      return reducer.store(Reducer::combine(reducer.load(cell), T(slots[key])));
    }
  });
}

// Planes lie end to end in the indices too, unless they share them.
u64 planes_per_block(const Extents& e) {
  u64 fit = kOrderedPositions / greater(e.positions(), e.segments());
  return e.outer > 1 ? 1 : greater(lesser(fit, e.planes() / (2 * multiprocessors())), u64{1});
}

u64 shared_bytes(const ScatterCall& call) {
  u64 segments = planes_per_block(call.extents) * call.extents.segments(),
      acc = call.op == Op::kSet ? 4 : greater(call.element.size, 4u);
  if (!call.is_float_sum()) return segments * acc;
  return greater<u64>(segments * acc + (kOrderedPositions + 1) * (acc + 2),
                      sizeof(BlockSort::TempStorage));
}

}  // namespace
}  // namespace resident

bool fits_shared_memory(const ScatterCall& call) {
  using namespace resident;
  const Extents& e = call.extents;
  if (call.fused() || e.row > kResidentRow || e.segments() > kResidentSegments) return false;
  u64 pack = planes_per_block(e), positions = pack * e.positions();
  // Enough blocks to fill the device, or so little work that saving launches matters more.
  bool worthwhile = e.planes() * e.row >= 4 * multiprocessors()
                        ? positions >= kResidentThreads / 2
                        : e.planes() * e.row >= multiprocessors() / 2 ||
                              (positions <= kResidentSmall && !call.is_float_sum());
  u64 most = call.is_float_sum() ? kOrderedPositions : kResidentPositions;
  return worthwhile && positions <= most &&
         pack * e.segments() <= kResidentSparsity * greater<u64>(positions, kResidentThreads) &&
         shared_bytes(call) <= device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

void scatter_in_shared_memory(Stream stream, const ScatterCall& call) {
  using namespace resident;
  const Extents& e = call.extents;
  Job job{call, Divider(e.row), Divider(e.outer), Divider(e.shared), u32(planes_per_block(e))};
  job.per_plane = job.pack == 1 ? 0 : ceil_div(u64{1} << 31, e.positions());
  auto start = [&](auto kernel, auto... reducer) {
    launch(stream, kernel,
           {ceil_div(e.planes(), job.pack) * e.row, kResidentThreads, shared_bytes(call)}, job,
           reducer...);
  };
  if (call.op == Op::kSet) {
    return with_word(call.element.size, [&](auto tag) {
      using Reducer = Overwrite<typename decltype(tag)::type>;
      start(scatter_resident<Reducer>, Reducer{});
    });
  }
  with_reducer(call.element, call.op, [&](auto reducer) {
    using Reducer = decltype(reducer);
    if constexpr (Reducer::kOrdered) {
      start(sum_resident<typename Reducer::T>);
    } else {
      start(scatter_resident<Reducer>, reducer);
    }
  });
}

}  // namespace jaxkern::cuda
