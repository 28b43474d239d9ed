#include "threads.h"

#include <torch/csrc/stable/c/shim.h>

#include <stdexcept>

namespace llm_kernels::cpu {
namespace {

void check(AOTITorchError status) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("torch's thread pool failed");
}

}  // namespace

int64_t thread_count() {
  uint32_t count = 1;
  check(torch_get_num_threads(&count));
  return count;
}

void run_on_pool(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* state) {
  if (count <= grain) return body(0, count, state);
  check(torch_parallel_for(0, count, grain, body, state));
}

}  // namespace llm_kernels::cpu
