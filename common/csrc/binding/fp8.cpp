#include "launch/fp8.h"

#include "binding/steps.h"

namespace llm_kernels::binding {
namespace {

Fp8Tensors check_outputs(const Tensor& out, const Tensor& input, const Tensor& scale,
                         int64_t columns) {
  out.expect_dtype({Dtype::float8_e4m3fn, Dtype::float8_e4m3fnuz});
  out.expect_matrix(input.size(0), columns);
  scale.expect_dtype(Dtype::float32);
  const Fp8 format = out.dtype() == Dtype::float8_e4m3fn ? Fp8::e4m3fn : Fp8::e4m3fnuz;
  return {out.matrix(), input.matrix(), input.size(0), columns, input.float_type(), format};
}

Fp8Tensors check_tensors(const Tensor& out, const Tensor& input, const Tensor& scale) {
  check_fp8_input(input);
  return check_outputs(out, input, scale, input.size(1));
}

}  // namespace

void check_fp8_input(const Tensor& input) {
  input.expect_float();
  input.expect_dims(2, 2, "[tokens, hidden]");
  input.expect_rows();
}

Fp8PerTokenArgs check_per_token(const Tensor& out, const Tensor& scale, const Tensor& input,
                                const Tensor& scale_ub) {
  const Fp8Tensors tensors = check_tensors(out, input, scale);
  if (scale.dim() == 1) {
    scale.expect_shape({tensors.rows});
  } else {
    scale.expect_shape({tensors.rows, 1});
  }
  if (scale_ub) {
    scale_ub.expect_dtype(Dtype::float32);
    scale_ub.expect_one_element();
  }
  return {tensors, scale.strided<float>(), scale_ub.data<const float>()};
}

Fp8PerGroupArgs PerGroup::check(const Call& call, int64_t columns) const {
  call.expect_range("group_size", group_size, 1, INT32_MAX);
  if (columns % group_size != 0) {
    refuse(call.op, "group_size", {"divide the ", columns, " columns to quantise"}, {group_size});
  }
  const Fp8Tensors tensors = check_outputs(out, input, scales, columns);
  scales.expect_shape({tensors.rows, columns / group_size});
  call.expect_finite("eps", eps, 1e-30);
  return {tensors,    scales.data<float>(),    scales.stride(0), scales.stride(1),
          group_size, static_cast<float>(eps), power_of_two};
}

namespace {

void fp8_quant_static(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& input = call.input("input");
  const Tensor& scale = call.input("scale");

  call.check_devices();
  const Fp8Tensors tensors = check_tensors(out, input, scale);
  const int64_t rows = tensors.rows, columns = tensors.columns;
  const bool fits = scale.dim() == 2
                        ? divides(scale.size(0), rows) && divides(scale.size(1), columns)
                        : scale.numel() == 1;
  if (!fits) scale.refuse_shape({"have one element or two sizes that divide ", input.shape()});
  call.check_overlaps();

  if (out.empty()) return;
  Fp8StaticArgs args{tensors, scale.data<const float>(), 0, 0, rows, columns};
  if (scale.numel() > 1) {
    args.scale_row_stride = scale.stride(0);
    args.scale_column_stride = scale.stride(1);
    args.block_rows = rows / scale.size(0);
    args.block_columns = columns / scale.size(1);
  }
  call.run(args);
}

void fp8_quant_per_tensor(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& scale = call.output("scale");
  const Tensor& input = call.input("input");

  call.check_devices();
  const Fp8Tensors tensors = check_tensors(out, input, scale);
  scale.expect_one_element();
  call.check_overlaps();

  if (out.empty()) return scale.fill(0);
  call.run(Fp8PerTensorArgs{tensors, scale.data<float>()});
}

void fp8_quant_per_token(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& scale = call.output("scale");
  const Tensor& input = call.input("input");
  const Tensor& scale_ub = call.optional_input("scale_ub");

  call.check_devices();
  const Fp8PerTokenArgs args = check_per_token(out, scale, input, scale_ub);
  call.check_overlaps();

  if (scale.empty()) return;
  call.run(args);
}

void per_group_fp8_quant(Call& call) {
  const PerGroup quant(call);

  call.check_devices();
  check_fp8_input(quant.input);
  const Fp8PerGroupArgs args = quant.check(call, quant.input.size(1));
  call.check_overlaps();

  if (quant.out.empty()) return;
  call.run(args);
}

const Implementation<fp8_quant_static> kStatic("fp8_quant_static", "scaled_fp8_quant");
const Implementation<fp8_quant_per_tensor> kPerTensor("fp8_quant_per_tensor", "scaled_fp8_quant");
const Implementation<fp8_quant_per_token> kPerToken("fp8_quant_per_token", "scaled_fp8_quant");
const Implementation<per_group_fp8_quant> kPerGroup("per_group_fp8_quant");

}  // namespace
}  // namespace llm_kernels::binding
