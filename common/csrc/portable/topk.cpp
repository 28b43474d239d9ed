#include "portable/router.h"

namespace llm_kernels {
namespace {

template <class Routing>
struct Topk : Kernel {
  static constexpr int kLanes = Routing::kLanes, kThreads = Routing::kThreads;
  struct Shared {
    typename Routing::Row rows[kThreads / kLanes];
    typename Group<kLanes>::Shared group;
  };
  TopkArgs args;
  Divisor group_size;

  DEVICE void operator()(Shared& shared) const {
    const int row = unsigned(device::thread()) / kLanes;
    Routing router(args, group_size, int64_t{device::block()} * (kThreads / kLanes) + row,
                   shared.group);
    router.await();
    router.choose(shared.rows[row]);
    router.write(shared.rows[row]);
  }
};

}  // namespace

void launch(const TopkArgs& args, Context& context) {
  with_router(args, [&](auto* router) {
    using Routing = std::remove_pointer_t<decltype(router)>;
    device::launch(Topk<Routing>{{}, args, group_size_of(args)},
                   ceil_div(args.tokens, Routing::rows_per_block(context)), Routing::kThreads,
                   context);
  });
}

}  // namespace llm_kernels
