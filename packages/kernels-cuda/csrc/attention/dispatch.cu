// Chooses CUDA's own kernels for a call of attention, from its shapes alone.
#include "attention/kernels.h"

namespace llm_kernels {
namespace {

bool is_latent(const KvCache& cache) {
  const PagedHeads &keys = cache.keys, &values = cache.values;
  return values.data == keys.data && values.size <= keys.size &&
         values.page_stride == keys.page_stride && values.row_stride == keys.row_stride &&
         values.head_stride == keys.head_stride;
}

}  // namespace

bool launch_tuned(const AttentionArgs& args, Context& context) {
  using namespace attention;
  const KvCache& cache = args.cache;
  if (cache.quantised && cache.format != Fp8::e4m3fn) return false;
  if (cache.keys.size > kMaxWideSize && !is_latent(cache)) return false;
  const std::optional<Batch> batch = make_batch(args);
  if (!batch) return false;
  if (head_size(*batch) > kMaxPrefillSize) {
    launch_wide(*batch, is_latent(cache), context);
  } else {
    const bool sm90 = launch_prefill_sm90 && device::traits(context).sm90a;
    launch_by_height(*batch, launch_decode, sm90 ? launch_prefill_sm90 : launch_prefill, context);
  }
  return true;
}

}  // namespace llm_kernels
