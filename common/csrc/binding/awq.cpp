#include "launch/awq.h"

#include "binding/call.h"

namespace llm_kernels::binding {
namespace {

void awq_dequantize(Call& call) {
  const Tensor& out = call.output("out");
  const Tensor& qweight = call.input("qweight");
  const Tensor& scales = call.input("scales");
  const Tensor& zeros = call.input("zeros");

  call.check_devices();
  qweight.expect_dtype(Dtype::int32);
  qweight.expect_dims(2, 2, "[rows, columns / 8]");
  qweight.expect_rows();
  const int64_t rows = qweight.size(0), words = qweight.size(1);
  qweight.expect_count(words, 0, INT64_MAX / 8, "columns");
  scales.expect_float();
  scales.expect_dims(2, 2, "[groups, columns]");
  const int64_t groups = scales.size(0);
  if (!divides(groups, rows)) {
    scales.refuse_shape({"have a row count that divides qweight's ", rows});
  }
  scales.expect_matrix(groups, 8 * words);
  zeros.expect_dtype(Dtype::int32);
  zeros.expect_matrix(groups, words);
  out.expect_dtype_of(scales);
  out.expect_matrix(rows, 8 * words);
  call.check_overlaps();

  if (out.empty()) return;
  call.run(AwqArgs{out.matrix(), qweight.matrix(), scales.matrix(), zeros.matrix(), rows, words,
                   rows / groups, scales.float_type()});
}

const Implementation<awq_dequantize> kDequantize("awq_dequantize");

}  // namespace
}  // namespace llm_kernels::binding
