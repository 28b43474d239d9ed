#include <algorithm>

#include "device.h"

namespace llm_kernels::device {
namespace {

constexpr size_t kMostThreads = 1024;  // of any portable kernel's block

Traits inspect(const sycl::device& gpu) {
  namespace info = sycl::info::device;
  const auto widths = gpu.get_info<info::sub_group_sizes>();
  if (std::count(widths.begin(), widths.end(), kWarp) == 0 || !gpu.has(sycl::aspect::fp16) ||
      gpu.get_info<info::max_work_group_size>() < kMostThreads ||
      gpu.get_info<info::local_mem_size>() < kSharedBytes) {
    throw std::runtime_error("llm-kernels: kernels-xpu cannot run on " +
                             gpu.get_info<info::name>() +
                             ". It needs fp16, sub-groups of 16, work-groups of 1024 and 64 KB of "
                             "local memory.");
  }
  // Intel calls a vector engine a compute unit. An Xe core has 8 of them, or 16 narrower ones.
  using EnginesPerCore = sycl::ext::intel::info::device::gpu_eu_count_per_subslice;
  const int engines = gpu.has(sycl::aspect::ext_intel_gpu_eu_count_per_subslice)
                          ? gpu.get_info<EnginesPerCore>()
                          : 1;
  // Where sub-groups of 8 exist, as on the Arc A series, XMX takes only those.
  const bool matrix_unit = LLM_KERNELS_XMX && gpu.is_gpu() &&
                           gpu.has(sycl::aspect::ext_intel_matrix) &&
                           std::count(widths.begin(), widths.end(), 8) == 0;
  return {kWarp, std::max(int(gpu.get_info<info::max_compute_units>()) / engines, 1), gpu.is_cpu(),
          matrix_unit};
}

}  // namespace

const Traits& traits(const Context& context) {
  return once_per_device(context.device, [&] { return inspect(queue_of(context).get_device()); });
}

}  // namespace llm_kernels::device
