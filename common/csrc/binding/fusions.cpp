// A backend whose backend.h defines LLM_KERNELS_UNFUSED has no launch() for these ops, and
// registers only their checks. Each then runs as the steps that kernels_common/_fusions.py gives
// it.
#include "backend.h"
#include "binding/steps.h"
#include "launch/activation.h"

namespace llm_kernels::binding {
namespace {

#ifdef LLM_KERNELS_UNFUSED
constexpr bool kFused = false;
#else
constexpr bool kFused = true;
#endif

template <void (*function)(Call&)>
struct Fusion : Implementation<function> {
  explicit Fusion(const char* name)
      : Implementation<function>(join({kFused ? "" : "check_", name}).c_str(), name) {}
};

void fused_add_rms_norm_fp8_quant(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& scale = call.output("scale");
  const Tensor& input = call.input("input");
  const Tensor& residual = call.optional_output("residual");
  const Tensor& weight = call.optional_input("weight");
  const double eps = call.number();
  const Tensor& scale_ub = call.optional_input("scale_ub");

  call.check_devices();
  Fp8PerTokenArgs quant = check_per_token(out, scale, input, scale_ub);
  const RmsNormArgs norm = check_norm(call, call.absent(), input, residual, weight, eps);
  call.check_overlaps();

  if constexpr (kFused) {
    if (scale.empty()) return;
    if (out.empty()) return call.run(quant);  // rows of no columns still get their scales
    quant.input = {};
    call.run(RmsNormFp8Args{norm, quant});
  }
}

void silu_and_mul_fp8_quant(Call& call) {
  const PerGroup quant(call);

  call.check_devices();
  check_fp8_input(quant.input);
  const SiluFp8Args args{quant.check(call, gated_width(quant.input))};
  call.check_overlaps();

  if constexpr (kFused) {
    if (quant.out.empty()) return;
    call.run(args);
  }
}

void moe_route(Call& call) {
  const Tensor& weights = call.output("weights");
  const Tensor& ids = call.output("ids");
  const Aligned aligned(call);
  const Grouped grouped(call);
  const int64_t block_size = call.integer();
  const Tensor& expert_map = call.optional_input("expert_map");

  call.check_devices();
  const TopkArgs topk = grouped.check(call, weights, ids);
  const MoeAlignArgs align =
      check_align(call, aligned, ids, topk.experts, block_size, expert_map, false);
  call.check_overlaps();

  if constexpr (kFused) {
    if (ids.empty()) return aligned.fill_for_no_ids();
    call.run(MoeRouteArgs{topk, align});
  }
}

const Fusion<fused_add_rms_norm_fp8_quant> kNormFp8("fused_add_rms_norm_fp8_quant");
const Fusion<silu_and_mul_fp8_quant> kSiluFp8("silu_and_mul_fp8_quant");
const Fusion<moe_route> kRoute("moe_route");

}  // namespace
}  // namespace llm_kernels::binding
