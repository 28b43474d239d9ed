#include "sm90/product_kernel.h"

namespace llm_kernels {

void launch_fp8_product(const Product& product, const ProductPlan& plan, Context& context) {
  product.weight.format == WeightFormat::fp8
      ? launch_format<WeightFormat::fp8>(product, plan, context)
      : launch_format<WeightFormat::fp8_blocks>(product, plan, context);
}

}  // namespace llm_kernels
