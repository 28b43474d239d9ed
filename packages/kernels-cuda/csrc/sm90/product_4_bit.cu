#include "sm90/product_kernel.h"

namespace llm_kernels {

void launch_4_bit_product(const Product& product, const ProductPlan& plan, Context& context) {
  product.weight.format == WeightFormat::int4
      ? launch_format<WeightFormat::int4>(product, plan, context)
      : launch_format<WeightFormat::mxfp4>(product, plan, context);
}

}  // namespace llm_kernels
