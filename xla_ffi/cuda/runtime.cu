// The calls into the CUDA runtime that are not kernel launches.
#include "cuda/launch.cuh"

namespace jaxkern::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall jaxkern with this GPU's compute capability in CUDAARCHS.";
  }
  throw std::runtime_error(message);
}

u64 device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Always the same amount, since other threads may be launching the kernel too.
void allow_shared_memory(const void* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  int most = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes;
  if (attributes.maxDynamicSharedSizeBytes >= most) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

u64 cached_lanes(u64 table_rows, u64 reads, u64 lanes, u64 lane_bytes) {
  if (table_rows == 0 || reads < 2 * table_rows) return lanes;
  u64 per_row = device_attribute(cudaDevAttrL2CacheSize) / table_rows;
  if (per_row * kNarrowSlabCachePercent / 100 < kSlabBytes) return lanes;
  u64 bytes = greater(per_row * kCachePercent / 100, kSlabBytes);
  return bytes >= lanes * lane_bytes ? lanes : (u64{1} << (bit_width(bytes) - 1)) / lane_bytes;
}

void copy(Stream stream, void* to, const void* from, u64 bytes) {
  if (to != from && bytes != 0) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream));
  }
}

void read_back(Stream stream, void* host, const void* device, u64 bytes) {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
}

std::string driver_problem() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver found";
  if (driver / 1000 >= CUDART_VERSION / 1000) return "";
  return "the NVIDIA driver supports CUDA " + std::to_string(driver / 1000) +
         " and the kernels were built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
         "; update the driver, or build with an older nvcc and --no-build-isolation";
}

}  // namespace jaxkern::cuda
