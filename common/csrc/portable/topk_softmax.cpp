#include "portable/router.h"

namespace llm_kernels {
namespace {

template <class T, int kCapacity, int kWantedLanes>
struct Topk : Kernel {
  using Routing = Router<T, kCapacity, kWantedLanes>;
  static constexpr int kLanes = Routing::kLanes, kThreads = most(kWantedLanes, 128);
  struct Shared {
    typename Routing::Row rows[kThreads / kLanes];
    typename Group<kLanes>::Shared group;
  };
  TopkSoftmaxArgs args;

  DEVICE void operator()(Shared& shared) const {
    const int row = unsigned(device::thread()) / kLanes;
    Routing router(args, int64_t{device::block()} * (kThreads / kLanes) + row, shared.group);
    router.await();
    router.route(shared.rows[row]);
  }
};

template <int kCapacity, int kWantedLanes>
bool launch_if_fits(const TopkSoftmaxArgs& args, Context& context) {
  if (args.experts > kCapacity) return false;
  with_type(args.type, [&](auto element) {
    const Topk<decltype(element), kCapacity, kWantedLanes> kernel{{}, args};
    const int rows = kernel.kThreads / lanes_for(kWantedLanes, device::traits(context).warp);
    device::launch(kernel, ceil_div(args.tokens, rows), kernel.kThreads, context);
  });
  return true;
}

}  // namespace

void launch(const TopkSoftmaxArgs& args, Context& context) {
#ifdef LLM_KERNELS_TUNING
  if (TUNE(lanes, 0) == 2 && launch_if_fits<16, 2>(args, context)) return;
  if (TUNE(lanes, 0) == 4 && launch_if_fits<32, 4>(args, context)) return;
  if (TUNE(lanes, 0) == 8 && launch_if_fits<64, 8>(args, context)) return;
#endif
  launch_if_fits<8, 2>(args, context) || launch_if_fits<32, 8>(args, context) ||
      launch_if_fits<64, kAnyWarp>(args, context) || launch_if_fits<128, kAnyWarp>(args, context) ||
      launch_if_fits<256, kAnyWarp>(args, context) ||
      launch_if_fits<384, kAnyWarp>(args, context) ||
      launch_if_fits<512, kAnyWarp>(args, context) ||
      launch_if_fits<1024, kRowBlock>(args, context) ||
      launch_if_fits<kMaxExperts, kRowBlock>(args, context);
}

}  // namespace llm_kernels
