// A second tuned kernel for the same op, which takes only the first configuration.
#include "gemm.h"
#include "portable/early_launch.h"
#include "portable/pack.h"

namespace llm_kernels {
namespace {

// A block makes a row, and a thread one output.
struct DotProducts : Kernel {
  static constexpr int kThreads = 256;
  GemmArgs args;

  DEVICE void operator()(Shared&) const {
    const int row = device::block(), column = device::thread();
    await_inputs();
    if (column >= args.n) return;
    float sum = 0;
    for (int k = 0; k < args.k; ++k) {
      sum += load_float(row_of<F16>(args.a, row) + k) * load_float(row_of<F16>(args.b, column) + k);
    }
    row_of<float>(args.out, row)[column] = sum;
    args.report->arch = 80;
  }
};

}  // namespace

bool launch_sm80(const GemmArgs& args, Context& context) {
  if (args.config != 0) return false;
  device::launch(DotProducts{{}, args}, args.m, DotProducts::kThreads, context);
  return true;
}

// Serves in a build that leaves out the sm90 source.
[[gnu::weak]] bool launch_tuned(const GemmArgs& args, Context& context);
bool launch_tuned(const GemmArgs& args, Context& context) { return launch_sm80(args, context); }

}  // namespace llm_kernels
