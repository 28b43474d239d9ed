#include "runtime.h"

#include <hip/hip_runtime_api.h>

#include <stdexcept>
#include <string>

#include "targets.h"
#include "vendor/host.h"

namespace llm_kernels::device {
namespace {

void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  (void)hipGetLastError();  // or torch's next launch would report it again
  throw std::runtime_error(std::string("llm-kernels: HIP could not ") + action + ": " +
                           hipGetErrorString(status));
}

// Some releases of HIP abort on a launch with no code for the GPU, so the names are compared first.
Traits inspect(int device) {
  hipDeviceProp_t gpu;
  check(hipGetDeviceProperties(&gpu, device), "describe the GPU");
  const std::string full_name = gpu.gcnArchName;  // such as gfx942:sramecc+:xnack-
  const std::string name = full_name.substr(0, full_name.find(':'));
  const std::string built = " " LLM_KERNELS_ROCM_ARCHITECTURES " ";
  if (built.find(" " + name + " ") == built.npos && built.find(" " + name + ":") == built.npos) {
    throw std::runtime_error(std::string("llm-kernels: kernels-rocm has no code for ") + gpu.name +
                             " (" + name + "); it was built for " LLM_KERNELS_ROCM_ARCHITECTURES +
                             ". Rebuild it with PYTORCH_ROCM_ARCH=" + name + ".");
  }
  const Target target{name};
  return {target.warp(), gpu.multiProcessorCount, target.has_mfma() || target.has_wmma(),
          target.fp8()};
}

}  // namespace

const Traits& traits(const Context& context) {
  return once_per_device(context.device, [&] { return inspect(context.device); });
}

void start(const void* function, const void* argument, int64_t blocks, int threads,
           const Context& context) {
  traits(context);
  expect_at_most(UINT32_MAX / threads, blocks);  // the hardware counts a grid in threads
  void* arguments[] = {const_cast<void*>(argument)};
  check(hipLaunchKernel(function, dim3(blocks), dim3(threads), arguments, 0,
                        static_cast<hipStream_t>(context.stream)),
        "launch a kernel");
}

}  // namespace llm_kernels::device
