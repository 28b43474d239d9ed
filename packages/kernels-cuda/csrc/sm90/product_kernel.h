// Hopper's product: a block's first warpgroup loads, and each of the others multiplies.
#pragma once

#include "sm90/product_epilogue.h"
#include "sm90/product_mainloop.h"
#include "sm90/product_producer.h"

namespace llm_kernels {

template <class T, WeightFormat kFormat, int kTokens>
struct WgmmaProduct : Kernel {
  using Shared = ProductShared<T, kFormat, kTokens>;
  static constexpr int kThreads = (1 + Shared::kShape.max_consumers()) * kWarpgroup;
  static constexpr int kResidentBlocks = 1;
  static constexpr bool kMovesRegisters = kTokens == 256 || (kTokens == 128 && Shared::k4Bit);
  static constexpr int kProducerRegisters = 56, kConsumerRegisters = kTokens == 256 ? 224 : 152;
  static_assert(sizeof(Shared) <= product_header_bytes(Shared::kShape));
  ProductParams p;

  // The consumers have nothing to do until the first stage lands, and ask L2 for the next ones.
  DEVICE void prefetch(const ClusterPlace& place, int consumer) const {
    if (p.prefetch_boxes == 0 || (p.grouped() && !p.product.groups.settled)) return;
    const Work work = Work::of(place.cluster, p, place);
    const BoxPlace box(consumer, p.plan.slabs);
    const Weight& weight = p.product.weight;
    const int thread = device::thread() % kWarpgroup;
    const int row = p.weight_row(work.first_slab + box.slab, thread / 2);
    if (work.count == 0 || row < 0) return;
    const char* codes = static_cast<const char*>(weight.codes) + work.expert * weight.expert_bytes +
                        row * weight.row_bytes;
    const int end = min(place.first_box + p.prefetch_boxes, min(place.end_box, p.boxes - 1));
#pragma unroll 1
    for (int at = place.first_box * Shared::kBoxBytes + (2 * box.part + thread % 2) * 128;
         at < end * Shared::kBoxBytes; at += 2 * p.plan.parts * 128) {
      prefetch_l2(codes + at);
    }
  }

  DEVICE void consume(Shared& shared, int consumer) const {
    const ClusterPlace place(p);
    prefetch(place, consumer);
    ProductMainloop<Shared> mainloop(p, shared, place, consumer);
    ProductEpilogue<Shared> epilogue(p, shared, place, consumer);
    if (p.plan.cluster_blocks() > 1) await_cluster();
    for (typename Shared::Jobs::Cursor at;; at.advance()) {
      const auto& job = shared.jobs.wait(at);
      const int count = device::shuffle(job.work.count, 0);
      if (count == 0) return;
      STAMP(4);
      float sums[kTokens / 2];
      mainloop.multiply(sums, count);
      STAMP(7);
      epilogue.finish(sums, job, Work(job.work));
      STAMP(10);
      shared.jobs.release(at);
    }
  }

  DEVICE void operator()(Shared& shared) const {
    STAMP(0);
    const int warpgroup = device::shuffle(warp() / kWarpgroupWarps, 0);
    if (warpgroup == 0) shared.init(p);
    if (device::thread() == kWarpgroup) prefetch_map(p.weights);
    if (device::thread() == kWarpgroup + device::kWarp && !p.gathers()) prefetch_map(p.input);
    device::barrier();
    if (p.plan.cluster_blocks() > 1) arrive_in_cluster();
    if (warpgroup == 0) {
      if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
      ProductProducer<Shared>(p, shared).run();
    } else {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(shared, warpgroup - 1);
    }
  }
};

ProductParams product_params(const Product& product, const ProductPlan& plan,
                             const Context& context);

template <WeightFormat kFormat>
void launch_format(const Product& product, const ProductPlan& plan, Context& context) {
  const ProductParams params = product_params(product, plan, context);
  with_half_type(product.type, [&](auto element) {
    const auto launch_if = [&](auto tokens) {
      using Chosen = WgmmaProduct<decltype(element), kFormat, decltype(tokens)::value>;
      if (plan.tokens != tokens) return;
      const device::Shape shape{
          int64_t{plan.clusters} * plan.cluster_blocks(), (1 + plan.consumers()) * kWarpgroup,
          sizeof(typename Chosen::Shared) + params.layout.bytes, plan.cluster_blocks()};
      device::launch(Chosen{{}, params}, shape, context);
    };
    launch_if(Int<16>{}), launch_if(Int<32>{}), launch_if(Int<64>{});
    launch_if(Int<128>{}), launch_if(Int<256>{});
  });
}

}  // namespace llm_kernels
