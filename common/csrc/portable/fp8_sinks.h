// Sinks of a row pass that find a row's scale and quantise it.
#pragma once

#include "portable/fp8_codec.h"
#include "portable/row_pass.h"

namespace llm_kernels {

template <class Codec>
struct CodeWriter {
  const Codec& codec;
  uint8_t* codes;
  float* scale_out;

  template <class Use>
  DEVICE auto addresses(Use use) {
    return use(codes, scale_out);
  }

  template <class Share, class Reader>
  DEVICE float amax(Share& share, const Reader& reader) const {
    float amax = 0;
    share.each(reader, [&](int64_t, const auto& values) { amax = Codec::amax(values, amax); });
    return device::float_of(share.group.max(device::bits_of(amax)));
  }

  template <class Share, class Reader, class Scaling>
  DEVICE void store(const Share& share, const Reader& reader, Scaling scaling) const {
    share.each(reader, [&](int64_t item, const auto& values) {
      codec.store(codes, item, values, scaling);
    });
  }
};

// One scale a row: a token's, or with kMayBeTensor a whole tensor's.
template <class Codec, bool kMayBeTensor = false>
struct RowScale {
  Codec codec;
  Strided<float> scales;
  const float* scale_ub;
  bool per_token;

  struct Writer : CodeWriter<Codec> {
    const RowScale& sink;
    float bound;

    DEVICE void prepare() { bound = sink.scale_ub ? *sink.scale_ub : INFINITY; }

    template <class Share, class Reader>
    DEVICE void write(Share& share, const Reader& reader) const {
      const float amax = this->amax(share, reader);
      float scale = device::fmin(amax, bound) / max_of(sink.codec.format);
      if (sink.per_token) scale = device::fmax(scale, min_scale_of(sink.codec.format));
      if (share.leads) *this->scale_out = scale;
      if (kMayBeTensor && !sink.per_token) {
        return with_reciprocal(scale, [&](auto times) { this->store(share, reader, times); });
      }
      if (amax < Over::kLimit) return this->store(share, reader, Over{scale, 1 / scale});
      share.each_from(0, [&](int64_t item) {
        sink.codec.store(this->codes, item, reader.again(item),
                         [scale](float value) { return value / scale; });
      });
    }
  };

  DEVICE Writer at(int64_t row, int item) const {
    return {{codec, codec.at(row, item).to, scales.data + row * scales.stride}, *this, 0};
  }
};

// Makes each group of a matrix a row of the pass.
struct ColumnGroups {
  Divisor per_row;
  int64_t items;  // in a group

  struct Place {
    int64_t row, group, item;
  };

  DEVICE Place find(int64_t number, int item) const {
    const auto [row, group] = per_row.divide(number);
    return {row, group, group * items + item};
  }
};

DEVICE float group_scale(float amax, float eps, Fp8 format, bool power_of_two) {
  const float scale = device::fmax(amax, eps) / max_of(format);
  return power_of_two ? device::float_of((device::bits_of(scale) + 0x7FFFFF) & 0xFF800000) : scale;
}

template <class Codec>
struct GroupScale {
  Codec codec;
  ColumnGroups groups;
  float* scales;
  int64_t row_stride, column_stride;
  float eps;
  bool power_of_two;

  struct Writer : CodeWriter<Codec> {
    const GroupScale& sink;

    DEVICE void prepare() {}

    template <class Share, class Reader>
    DEVICE void write(Share& share, const Reader& reader) const {
      const float scale =
          group_scale(this->amax(share, reader), sink.eps, sink.codec.format, sink.power_of_two);
      if (share.leads) *this->scale_out = scale;
      this->store(share, reader, Times{1 / scale});
    }
  };

  DEVICE Writer at(int64_t number, int item) const {
    const auto place = groups.find(number, item);
    return {{codec, codec.at(place.row, place.item).to,
             scales + place.row * row_stride + place.group * column_stride},
            *this};
  }
};

// A scale for each kFp8Block columns of a row that a block holds whole. Adjacent lanes hold a
// group.
template <class Codec>
struct GroupsInRow {
  static constexpr int kLanes = kFp8Block / Codec::kElements;
  Codec codec;
  float* scales;
  int64_t row_stride, column_stride;
  bool power_of_two;

  struct Writer : CodeWriter<Codec> {
    const GroupsInRow& sink;

    DEVICE void prepare() {}

    template <class Share, class Reader>
    DEVICE void write(Share& share, const Reader&) const {
      share.each_held([&](int i, int item, bool exists) {
        const uint32_t amax = lanes_max<kLanes>(device::bits_of(Codec::amax(share.held[i], 0)));
        if (!exists) return;
        const float scale =
            group_scale(device::float_of(amax), kGroupEps, sink.codec.format, sink.power_of_two);
        if (lane() % kLanes == 0) this->scale_out[item / kLanes * sink.column_stride] = scale;
        sink.codec.store(this->codes, item, share.held[i], Times{1 / scale});
      });
    }
  };

  DEVICE Writer at(int64_t row, int item) const {
    float* first = scales + row * row_stride + item / kLanes * column_stride;
    return {{codec, codec.at(row, item).to, first}, *this};
  }
};

// The source that reads a codec's input as it is.
template <class Codec>
struct Unchanged {
  using Item = typename Codec::Item;
  Codec codec;
  ColumnGroups groups;

  struct Reader {
    const Codec& codec;
    typename Codec::Cursor cursor;

    template <class Use>
    DEVICE auto addresses(Use use) {
      return use(cursor.from);
    }
    DEVICE Item again(int64_t item) const { return codec.load(cursor, item, true); }

    template <class Share>
    DEVICE void read(Share& share) const {
      share.each_held(
          [&](int i, int item, bool exists) { share.held[i] = codec.load(cursor, item, exists); });
    }
  };

  DEVICE Reader at(int64_t number, int item) const {
    const auto place = groups.find(number, item);
    return {codec, codec.at(place.row, place.item)};
  }
};

}  // namespace llm_kernels
