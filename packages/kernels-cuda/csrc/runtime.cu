#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

#include "runtime.h"
#include "stream_end.h"
#include "vendor/host.h"

namespace llm_kernels::device {
namespace {

constexpr int kOldestArch = 80;
constexpr size_t kDefaultSharedBytes = 48 * 1024;
constexpr size_t kMinSharedBytes = 99 * 1024;  // sm_86, sm_89 and sm_120

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("llm-kernels: CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

__global__ void witness() {}

// The architecture that the code chosen for this GPU was compiled for. Code for sm_80 that runs on
// a later GPU does not wait for the previous kernel, so it must not be launched early.
int compiled_arch(const cudaDeviceProp& gpu) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, witness);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string arch = std::to_string(gpu.major * 10 + gpu.minor);
    throw std::runtime_error(
        std::string("llm-kernels: kernels-cuda has no code for ") + gpu.name + " (sm_" + arch +
        "); it was built for " LLM_KERNELS_CUDA_ARCHITECTURES ". " +
        (gpu.major * 10 < kOldestArch ? "It needs sm_80 or later."
                                      : "Rebuild it with CUDAARCHS=" + arch + "."));
  }
  check(status, "load the kernels");
  return attributes.ptxVersion;
}

// Lets a new GPU run the paths of an older one. The package checks the value when it loads.
int arch_cap() {
  const char* text = std::getenv("LLM_KERNELS_CUDA_ARCH");
  return text && *text ? std::max(std::atoi(text), kOldestArch) : std::numeric_limits<int>::max();
}

Traits inspect(int device) {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, device), "describe the GPU");
  const int real = gpu.major * 10 + gpu.minor, usable = std::min(real, compiled_arch(gpu));
  const int arch = std::min(usable, arch_cap());
  return {gpu.warpSize, gpu.multiProcessorCount, arch,
          arch < usable ? kMinSharedBytes : gpu.sharedMemPerBlockOptin, real == 90 && arch == 90};
}

}  // namespace

const Traits& traits(const Context& context) {
  return once_per_device(context.device, [&] { return inspect(context.device); });
}

bool launches_early(const Context& context) {
  return traits(context).overlaps_launches() && context.early_launch &&
         StreamEnd(static_cast<cudaStream_t>(context.stream)).favours_early_launch();
}

void Entry::launch(const void* argument, const Shape& shape, const Context& context) {
  const Traits& gpu = traits(context);
  expect_at_most(INT32_MAX, shape.blocks);
  const uint64_t bit = uint64_t{1} << context.device;
  const size_t shared_bytes = (shape.shared_bytes + 1) / 2 * 2 + !context.early_launch;
  if (shared_bytes > kDefaultSharedBytes && !(unlocked_ & bit)) {
    check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(gpu.shared_bytes)),
          "grant shared memory");
    unlocked_ |= bit;
  }

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads),
                            shared_bytes,       static_cast<cudaStream_t>(context.stream),
                            attributes,         0};
  std::optional<StreamEnd> end;
  if (gpu.overlaps_launches() && context.early_launch &&
      end.emplace(config.stream).favours_early_launch()) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  void* arguments[] = {const_cast<void*>(argument)};
  check(cudaLaunchKernelExC(&config, function_, arguments), "launch a kernel");
  if (end) end->note_own_kernel();
}

}  // namespace llm_kernels::device
