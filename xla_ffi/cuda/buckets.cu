// Ordered sums of many narrow rows. Reading such rows in sorted order would waste most of every
// memory access, so here they travel with their keys, and are never fully sorted.
//
// Row `key` of the result belongs to bucket key % kBuckets. The first kernel orders each tile of
// the input by bucket, where it lies, so it needs no counting pass and its writes are contiguous.
// In the second, a warp collects one bucket from every tile, which keeps position order, and adds
// it up in shared memory. That is quick only if the buckets are even: the first kernel checks, and
// otherwise leaves the work to the sort.
#include "core/runs.h"
#include "cuda/bucket_tiles.cuh"
#include "cuda/segments.cuh"

namespace jaxkern::cuda {
namespace buckets {
namespace {

// The items of one bucket in position order, a few per lane at a time.
template <class Item>
class BucketReader {
 public:
  struct Batch {
    Item items[kBucketSteps];
    u32 size;  // Item u of a lane is number u * 32 + lane. Zero at the end.
  };

  JK_DEVICE BucketReader(const Job& job, u32 bucket, u8* owners)
      : job_(job), bucket_(bucket), lane_(threadIdx.x % kWarp), owners_(owners) {
    look_ahead();
  }

  JK_DEVICE Batch next() {
    while (done_ >= size_ && tile_ < job_.tiles) open_tiles();
    Batch batch;
    batch.size = lesser<u32>(size_ - lesser(done_, size_), kBucketSteps * kWarp);
    JK_UNROLL
    for (int u = 0; u < kBucketSteps; ++u, done_ += kWarp) {
      u32 i = done_ + lane_, at = __shfl_sync(kAllLanes, shift_, i < size_ ? owners_[i] : 0) + i;
      batch.items[u] = load_words_if(i < size_, static_cast<const Item*>(job_.items) + at);
    }
    return batch;
  }

 private:
  JK_DEVICE void look_ahead() {
    auto start = [&](u32 bucket) {
      u64 row = u64(bucket / kBinsPerThread) * job_.tiles + tile_ + lane_;
      return tile_ + lane_ < job_.tiles
                 ? job_.starts[row * kBinsPerThread + bucket % kBinsPerThread]
                 : 0;
    };
    first_ = start(bucket_), end_ = start(bucket_ + 1);
  }

  // Each lane takes a tile, and signs the items that come from it.
  JK_DEVICE void open_tiles() {
    u32 count = end_ - first_, end = warp_inclusive_sum(count, lane_);
    shift_ = (tile_ + lane_) * job_.tile + end_ - end;
    size_ = __shfl_sync(kAllLanes, end, kWarp - 1);
    done_ = 0;
    tile_ += kWarp;
    look_ahead();
    __syncwarp();
#pragma unroll 1
    for (u32 i = end - count; i < end; ++i) owners_[i] = lane_;
    __syncwarp();
  }

  const Job& job_;
  u32 bucket_, lane_, tile_ = 0, first_, end_, shift_ = 0, done_ = 0, size_ = 0;
  u8* owners_;
};

// A key's unfinished run, and how many rows it has had.
template <class Acc, int kWidth>
struct alignas(sizeof(Acc) * (kWidth + 1) & -(sizeof(Acc) * (kWidth + 1))) Open {
  Acc sum[kWidth];
  u32 count;
};

// The sums of one bucket's keys.
template <class T, int kWidth>
class BucketSums {
  using Acc = typename Sum<T>::Acc;
  using Run = Open<Acc, kWidth>;

 public:
  JK_INLINE static u32 bytes(const Job& job) {
    return round_up(job.locals * (sizeof(Run) + job.levels * kWidth * sizeof(Acc)), 16);
  }

  JK_DEVICE BucketSums(const Job& job, void* space)
      : job_(job),
        lane_(threadIdx.x % kWarp),
        open_(static_cast<Run*>(space)),
        upper_(reinterpret_cast<Acc*>(open_ + job.locals)) {
    Run empty{};
    JK_UNROLL
    for (int c = 0; c < kWidth; ++c) empty.sum[c] = -Acc(0);
    for (u32 i = lane_; i < job.locals; i += kWarp) open_[i] = empty;
    for (u32 i = lane_; i < job.levels * job.locals * kWidth; i += kWarp) upper_[i] = -Acc(0);
    __syncwarp();
  }

  // Of the lanes that hold one key, the lowest adds the rows of all, in lane order.
  JK_DEVICE void add(const Item<T, kWidth>& item, u32 size) {
    u32 lower = (1u << lane_) - 1;
    u32 peers = lanes_with_same<kLocalBits>(item.local) & (size < kWarp ? (1u << size) - 1 : ~0u);
    bool leads = lane_ < size && (peers & lower) == 0;
    u32 waiting = leads ? peers : 0;
    Run run;
    if (leads) run = open_[item.local];
    Acc mine[kWidth], row[kWidth];
    JK_UNROLL
    for (int c = 0; c < kWidth; ++c) row[c] = mine[c] = widen(item.row[c]);
    while (true) {
      if (waiting) {
        JK_UNROLL
        for (int c = 0; c < kWidth; ++c) run.sum[c] += row[c];
        if (++run.count % kRun == 0) close(run, item.local);
        waiting &= waiting - 1;
      }
      if (!__any_sync(kAllLanes, waiting)) break;
      JK_UNROLL
      for (int c = 0; c < kWidth; ++c) row[c] = __shfl_sync(kAllLanes, mine[c], __ffs(waiting) - 1);
    }
    if (leads) open_[item.local] = run;
    __syncwarp();
  }

  JK_DEVICE void finish(u32 bucket) const {
    const ScatterCall& call = job_.call;
    T initial = call.initial<T>();
    auto cell = [&](u32 local) {
      return static_cast<T*>(call.out) + (local * kBuckets + bucket) * kWidth;
    };
    u32 locals = (job_.keys - bucket + kBuckets - 1) / kBuckets;
    for (u32 local = lane_; !call.fresh && local < locals; local += kWarp)
      prefetch_to_l2(cell(local));
    for (u32 local = lane_; local < locals; local += kWarp) {
      Run run = open_[local];
      if (run.count == 0 && !call.fresh) continue;
      JK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        for (u32 level = 0; level < job_.levels; ++level)
          run.sum[c] = upper(level, local)[c] + run.sum[c];
        run.sum[c] = widen(call.fresh ? initial : cell(local)[c]) + run.sum[c];
      }
      JK_UNROLL
      for (int c = 0; c < kWidth; ++c) cell(local)[c] = Sum<T>().store(run.sum[c]);
    }
  }

 private:
  JK_DEVICE Acc* upper(u32 level, u32 local) const {
    return upper_ + (level * job_.locals + local) * kWidth;
  }

  JK_DEVICE void close(Run& run, u32 local) const {
#pragma unroll 1
    for (u32 level = 0, runs = run.count / kRun;; ++level, runs /= kRun) {
      bool full = runs % kRun == 0;
      JK_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        Acc total = upper(level, local)[c] + run.sum[c];
        upper(level, local)[c] = full ? -Acc(0) : total;
        run.sum[c] = full ? total : -Acc(0);
      }
      if (!full) return;
    }
  }

  const Job& job_;
  u32 lane_;
  Run* open_;
  Acc* upper_;  // [levels, locals, kWidth]: the totals of finished runs, as in RunTotals.
};

template <class T, int kWidth>
__global__ __launch_bounds__(kBucketWarps* kWarp) void sum_buckets(
    const __grid_constant__ Job job) {
  using Sums = BucketSums<T, kWidth>;
  __shared__ u8 owners[kBucketWarps][kWarp * kMostPerBucket];
  const u32 warp = threadIdx.x / kWarp, bucket = blockIdx.x * kBucketWarps + warp;
  if (*job.uneven || bucket >= kBuckets) return;
  BucketReader<Item<T, kWidth>> reader(job, bucket, owners[warp]);
  Sums sums(job, advance(memory, warp * Sums::bytes(job)));
  for (auto next = reader.next(); next.size != 0;) {
    auto batch = next;
    next = reader.next();
    JK_UNROLL
    for (u32 u = 0; u < kBucketSteps; ++u) {
      if (u * kWarp < batch.size) sums.add(batch.items[u], batch.size - u * kWarp);
    }
  }
  sums.finish(bucket);
}

template <class T, int kWidth>
const u32* start(Stream stream, ScatterCall& call) {
  using Word = RawWord<sizeof(T)>;
  constexpr u32 kTile = items_per_thread(sizeof(T) * kWidth) * kThreads;
  const Extents& e = call.extents;
  Job job{call, RowMap(e, call.plane_rows), u32(e.planes() * e.positions()),
          u32(e.planes() * e.segments()), kTile};
  job.tiles = ceil_div(job.rows, kTile);
  job.locals = ceil_div(job.keys, kBuckets);
  job.levels = (bit_width(u64{job.tiles} * kMostPerBucket) - 1) / kRunBits;
  u64 tile_bytes = kCounterBytes + kTile * kWidth * sizeof(T);
  u64 sum_bytes = kBucketWarps * BucketSums<T, kWidth>::bytes(job);
  u64 most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - (4 << 10);
  u64 need = job.rows * sizeof(Item<T, kWidth>) + u64{job.tiles} * kBins * sizeof(u16) + 1024;
  if (tile_bytes > most || sum_bytes > most / 2 || need > call.scratch.room<u8>()) return nullptr;

  job.uneven = call.scratch.take<u32>(1);
  Scratch rest = call.scratch;
  job.items = rest.take<Item<T, kWidth>>(job.rows);
  job.starts = rest.take<u16>(u64{job.tiles} * kBins);
  run(stream, FillCall{4, 1, 1, nullptr, job.uneven});
  launch(stream, order_tiles<Word, kWidth>, {job.tiles, kThreads, tile_bytes}, job);
  launch(stream, sum_buckets<T, kWidth>,
         {ceil_div(kBuckets, kBucketWarps), kBucketWarps * kWarp, sum_bytes}, job);
  return job.uneven;
}

}  // namespace
}  // namespace buckets

const u32* try_sum_in_buckets(Stream stream, ScatterCall& call) {
  using namespace buckets;
  const Extents& e = call.extents;
  u64 rows = e.planes() * e.positions(), keys = e.planes() * e.segments();
  if (!call.is_float_sum() || call.fused() || call.sorted || call.plan) return nullptr;
  if (rows < kBucketRows || rows > kMaxPositions || keys > rows) return nullptr;
  if (keys < kKeysPerBucket * kBuckets || keys > kBuckets << kLocalBits) return nullptr;
  if (common_word(call.updates) != 16 || call.indices.bound != e.length) return nullptr;
  const u32* uneven = nullptr;
  with_float(call.element, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (e.row == 1) uneven = start<T, 1>(stream, call);
    if constexpr (sizeof(T) < 8) {
      if (e.row == 2) uneven = start<T, 2>(stream, call);
      if (e.row == 3) uneven = start<T, 3>(stream, call);
      if (e.row == 4) uneven = start<T, 4>(stream, call);
    }
  });
  return uneven;
}

}  // namespace jaxkern::cuda
