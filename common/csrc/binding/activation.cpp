#include "launch/activation.h"

#include "binding/rows.h"
#include "binding/steps.h"

namespace llm_kernels::binding {

int64_t gated_width(const Tensor& input) {
  input.expect_float_rows();
  if (input.size(-1) % 2 != 0) input.refuse_shape({"have an even width"});
  return input.size(-1) / 2;
}

namespace {

void run_gated(Call& call, const Tensor& out, const Tensor& input, Activation activation) {
  call.check_devices();
  const int64_t width = gated_width(input);
  out.expect_rows_like(input, width);
  call.check_overlaps();

  if (out.empty()) return;
  const MergedRows merged{&input, &out};
  call.run(GatedArgs{merged.rows_of(out), merged.rows_of(input), merged.outer(), width,
                     input.float_type(), activation});
}

void silu_and_mul(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  run_gated(call, out, input, Activation::silu);
}

void gelu_and_mul(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  const bool tanh = call.flag();
  run_gated(call, out, input, tanh ? Activation::gelu_tanh : Activation::gelu);
}

const Implementation<silu_and_mul> kSilu("silu_and_mul");
const Implementation<gelu_and_mul> kGelu("gelu_and_mul");

}  // namespace
}  // namespace llm_kernels::binding
