#include "launch/norm.h"

#include "binding/rows.h"
#include "binding/steps.h"

namespace llm_kernels::binding {

RmsNormArgs check_norm(const Call& call, const Tensor& out, const Tensor& input,
                       const Tensor& residual, const Tensor& weight, double eps) {
  input.expect_float_rows();
  const int64_t hidden = input.size(-1);
  if (residual) residual.expect_rows_like(input, hidden);
  if (weight) {
    weight.expect_dtype_of(input);
    weight.expect_shape({hidden});
    weight.expect_rows();
  }
  call.expect_finite("eps", eps, 0);
  if (out) out.expect_rows_like(input, hidden);

  const MergedRows merged{&input, &out, &residual};
  RmsNormArgs args{};
  args.out = merged.rows_of(out);
  args.input = merged.rows_of(input);
  args.residual = merged.rows_of(residual);
  args.outer = merged.outer();
  args.hidden = hidden;
  args.weight = weight.data();
  args.type = input.float_type();
  args.eps = static_cast<float>(eps);
  return args;
}

namespace {

void rms_norm(Call& call) {
  Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  const Tensor& weight = call.optional_input("weight");
  const double eps = call.number();

  call.check_devices();
  const RmsNormArgs args = check_norm(call, out, input, call.absent(), weight, eps);
  out.may_be(input);
  call.check_overlaps();

  if (out.empty()) return;
  call.run(args);
}

void fused_add_rms_norm(Call& call) {
  const Tensor& input = call.output("input");
  const Tensor& residual = call.output("residual");
  const Tensor& weight = call.optional_input("weight");
  const double eps = call.number();

  call.check_devices();
  const RmsNormArgs args = check_norm(call, input, input, residual, weight, eps);
  call.check_overlaps();

  if (input.empty()) return;
  call.run(args);
}

const Implementation<rms_norm> kRmsNorm("rms_norm");
const Implementation<fused_add_rms_norm> kAddRmsNorm("fused_add_rms_norm");

}  // namespace
}  // namespace llm_kernels::binding
