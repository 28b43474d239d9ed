#include "backend.h"
#include "device.h"

namespace llm_kernels {

void* backend::current_stream(int32_t) {
  // Never freed: the SYCL runtime may be gone by the time this library's statics are.
  static auto* queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return queue;
}

// Kernels are chosen by the count of cores, so that is a setting and not this machine's.
const device::Traits& device::traits(const Context&) {
  static const Traits traits{kWarp, LLM_KERNELS_CORES, true, true};
  return traits;
}

}  // namespace llm_kernels
