#include "sm90/product_kernel.h"

namespace llm_kernels {

void launch_plain_product(const Product& product, const ProductPlan& plan, Context& context) {
  launch_format<WeightFormat::plain>(product, plan, context);
}

}  // namespace llm_kernels
