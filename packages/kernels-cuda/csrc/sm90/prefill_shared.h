// What the producer and the consumers of the wgmma attention kernel share.
#pragma once

#include "attention/kernels.h"
#include "attention/softmax.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"

namespace llm_kernels::attention {

template <class Element, class Config>
struct PrefillShared {
  using T = Element;
  static constexpr int kSize = Config::kSize, kKeys = Config::kKeys, kRows = 128;
  static constexpr int kConsumerWarps = kRows / 16, kProducerWarps = 4;
  static constexpr int kLines = ceil_div(kSize * sizeof(T), kSwizzleBytes);
  static constexpr int kQueryStages = Config::kQueryStages;
  static constexpr int kTiles = 4;  // the producer is at most three ahead of an epilogue

  template <int kHeight>
  struct Stage {
    SwizzledTile<T, kHeight> lines[kLines];
  };
  using QueryRing = Pipeline<Stage<kRows>, Config::kQueryStages>;
  using KeyRing = Pipeline<Stage<kKeys>, Config::kStages>;

  // Comes with a stage of queries. The producer works it all out, since it has the time.
  struct Tile {
    Work work;
    float score_factor, value_scale;
    KeyRange seen[kRows];
    uint32_t out_offsets[kRows];
  };

  // Comes with a stage of keys. Each producer warp writes its quarter of both.
  struct Contents {
    uint32_t present[kKeys / 32];  // a bit for each key
    uint32_t masked;               // not 0 if a row may not see one
  };

  QueryRing queries;
  KeyRing keys, values;
  SwizzledTile<T, 16> results[kConsumerWarps];
  Tile tiles[kTiles];
  Contents contents[Config::kStages];
  Survey::Shared survey;
  int32_t next_work[2];
};

}  // namespace llm_kernels::attention
