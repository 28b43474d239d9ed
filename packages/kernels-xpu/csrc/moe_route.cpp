#include "portable/moe_route.h"

namespace llm_kernels {

void launch(const MoeRouteArgs& args, Context& context) { launch_route<InOneBlock>(args, context); }

}  // namespace llm_kernels
