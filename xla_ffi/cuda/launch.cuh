// Host helpers for launching kernels.
#pragma once

#include <cuda_runtime.h>

#include "core/dispatch.h"
#include "core/tuning.h"
#include "cuda/kernels.h"

namespace jaxkern::cuda {

using namespace tuning::cuda;

// Throws unless `status` is success.
void check(cudaError_t status);

// Of the device that XLA made current for this call.
u64 device_attribute(cudaDeviceAttr attribute);

inline u64 multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Lets a kernel have all the shared memory that a block can. Every kernel gets 48 KiB without that,
// and none that has dynamic shared memory has over half as much static.
constexpr u64 kPlainSharedBytes = 24 << 10;
void allow_shared_memory(const void* kernel);

// How many lanes of each row to read at a time so that a table stays in L2 over `reads` row reads.
u64 cached_lanes(u64 table_rows, u64 reads, u64 lanes, u64 lane_bytes);

struct Grid {
  u64 blocks;
  dim3 threads = kThreads;
  u64 shared_bytes = 0;
  u64 slabs = 1;  // Copies of the grid, along y and z.

  static Grid covering(u64 items, int items_per_thread = 1) {
    return {ceil_div(items, u64(kThreads) * items_per_thread)};
  }
};

template <class... Params, class... Args>
void launch_blocks(Stream stream, void (*kernel)(Params...), dim3 blocks, dim3 threads,
                   u64 shared_bytes, const Args&... args) {
  if (shared_bytes > kPlainSharedBytes) allow_shared_memory(reinterpret_cast<void*>(kernel));
  kernel<<<blocks, threads, shared_bytes, stream>>>(args...);
  check(cudaGetLastError());
}

template <class... Params, class... Args>
void launch(Stream stream, void (*kernel)(Params...), Grid grid, const Args&... args) {
  if (grid.blocks == 0 || grid.slabs == 0) return;
  require(grid.blocks < u64{1} << 31, "the input needs ", grid.blocks,
          " thread blocks, more than CUDA allows. Split it into several calls.");
  u64 layers = ceil_div(grid.slabs, 65535);
  dim3 blocks(grid.blocks, ceil_div(grid.slabs, layers), layers);
  launch_blocks(stream, kernel, blocks, grid.threads, grid.shared_bytes, args...);
}

}  // namespace jaxkern::cuda
