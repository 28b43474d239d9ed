// A backend may define this launch() itself. A unity build must then compile the two apart, which
// is why this file's name sorts early.
#include "portable/moe_route.h"

namespace llm_kernels {

[[gnu::weak]] void launch(const MoeRouteArgs& args, Context& context);
void launch(const MoeRouteArgs& args, Context& context) { launch_route<InOneBlock>(args, context); }

}  // namespace llm_kernels
