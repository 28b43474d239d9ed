#include "launch/norm.h"

#include "portable/fp8_sinks.h"
#include "portable/lean.h"
#include "portable/rms.h"

namespace llm_kernels {
namespace {

// A place in a row, counted in 16-byte items. Unless kAligned they move in pieces, but
// threads hold the same elements either way: so the sum of squares does not depend on the layout.
template <class T, bool kAligned>
struct Cursor {
  static constexpr int N = kWide<T>;
  using Item = Pack<T, N>;
  T* first;
  int64_t columns;  // from `first` to the end of the row

  DEVICE Cursor(const T* row, int item, int64_t hidden)
      : first(const_cast<T*>(row) + item * N), columns(hidden - item * N) {}

  DEVICE int elements(int64_t item) const { return int(min<int64_t>(columns - item * N, N)); }

  DEVICE Item load(int64_t item, bool exists) const {
    const T* from = first + item * N;
    if constexpr (kAligned) {
      return Item::load_or_zeros(from, exists);
    } else {
      return Item::load_unaligned(from, exists ? elements(item) : 0);
    }
  }

  DEVICE void store(int64_t item, const Item& values) const {
    if constexpr (kAligned) {
      values.store(first + item * N);
    } else {
      values.store_unaligned(first + item * N, elements(item));
    }
  }
};

// Args is RmsNormArgs or OffsetNormArgs. With the latter, a 16-bit item may have 32 bytes of fp32
// weights. Only their first half waits in registers during the reduction: loading it brings the
// second into the cache.
template <class T, bool kAligned, class Args>
struct Normalised {
  static constexpr bool kOffset = std::is_same_v<Args, OffsetNormArgs>;
  static constexpr bool kMayWiden = kOffset && sizeof(T) == 2;
  static constexpr bool kMayLeaveRange = kSquaresMayLeaveRange<T>;
  using At = Cursor<T, kAligned>;
  using Item = typename At::Item;
  Args args;
  RowFinder rows;
  float per_column;

  // Whether the weights are wider than the row.
  DEVICE bool widens() const {
    if constexpr (kMayWiden) return args.weight_type == Float::f32;
    return false;
  }

  struct Reader {
    const Normalised& source;
    At input, residual, weight;
    float factor;
    float lift = 1;  // the part of the factor that comes first, in a row that is out of range

    template <class Use>
    DEVICE auto addresses(Use use) {
      return use(input.first, residual.first, weight.first);
    }
    DEVICE bool adds() const { return source.args.residual.data; }
    DEVICE bool weighs() const { return kOffset || source.args.weight; }

    // Adds the residual and stores the sum, and takes in the squares.
    DEVICE Item take(int64_t item, Item values, const Item& old, float& squares) const {
      if (adds()) {
        values = Item::of([&](int i) { return values[i] + old[i]; });
        residual.store(item, values);
      }
      squares += sum_of_squares<At::N>([&](int i) { return values[i]; });
      return values;
    }

    DEVICE Pack<float, 4> fp32_weights(int64_t item, int half, bool exists) const {
      const Cursor<float, kAligned> halves(reinterpret_cast<float*>(weight.first), 0,
                                           weight.columns);
      return halves.load(2 * item + half, exists);
    }

    // The first 16 bytes of an item's weights.
    DEVICE Item load_weights(int64_t item, bool exists) const {
      if constexpr (kMayWiden && kAligned) {
        return weight.load(source.widens() ? 2 * item : item, exists);
      } else if constexpr (kMayWiden) {
        if (source.widens()) {
          const auto low = fp32_weights(item, 0, exists);
          return {{low.words[0], low.words[1], low.words[2], low.words[3]}};
        }
      }
      return weight.load(item, exists && weighs());
    }

    DEVICE Item scaled(const Item& values, const Item& weights, int64_t item, bool exists) const {
      if constexpr (kOffset) {
        const auto with = [&](auto weight_of) {
          return Item::of([&](int i) {
            return values[i] * factor * (source.args.weight_offset + weight_of(i));
          });
        };
        if (!source.widens()) return with([&](int i) { return weights[i]; });
        const auto high = fp32_weights(item, 1, exists);
        return with(
            [&](int i) { return device::float_of((i < 4 ? weights.words : high.words)[i % 4]); });
      } else {
        if (!weighs()) return Item::of([&](int i) { return values[i] * factor; });
        return Item::of([&](int i) { return values[i] * factor * weights[i]; });
      }
    }

    DEVICE Item reload(int64_t item) const {
      return adds() ? residual.load(item, true) : input.load(item, true);
    }

    DEVICE Item lifted(const Item& values) const {
      return Item::of([&](int i) { return values[i] * lift; });
    }

    DEVICE Item again(int64_t item) const {
      const Item values = reload(item), weights = load_weights(item, true);
      return scaled(kMayLeaveRange && lift != 1 ? lifted(values) : values, weights, item, true);
    }

    // The row's mean square, plus eps. add_held(i, item, sum) and add_other(item, sum) add an
    // item's.
    //
    // A thread keeps apart the sums of the threads that it stands for. So a row's bits do not
    // depend on the team, and with it on the batch.
    template <class Share, class AddHeld, class AddOther>
    DEVICE float mean_square(Share& share, float eps, AddHeld add_held, AddOther add_other) const {
      constexpr int kSums = Share::kStandsFor;
      float squares[kSums] = {};
      share.each_held([&](int i, int item, bool exists) {
        if (exists) add_held(i, item, squares[i % kSums]);
      });
      float total;
      if constexpr (kSums == 4) {  // a medium row, which is held whole
        total = share.group.sum(squares);
      } else {
        share.each_from(Share::kDepth, [&](int64_t item) {
          float sum = squares[0];
          add_other(item, sum);
          squares[0] = squares[kSums - 1], squares[kSums - 1] = sum;
        });
        total = kSums == 1 ? share.group.sum(squares[0])
                           : share.group.sum(squares[0], squares[kSums - 1]);
      }
      return device::fma(total, source.per_column, eps);
    }

    // Finds the factor of a row whose squares left fp32's range. Other rows of the warp keep
    // theirs.
    template <class Share>
    DEVICE void rescale(Share& share, SquaresRange range) {
      const float by = range.scale();
      const auto add = [&](const Item& values, float& sum) {
        sum += sum_of_squares<At::N>([&](int i) { return values[i] * by; });
      };
      share.group.sync();
      const float mean = mean_square(
          share, source.args.eps * by * by,
          [&](int i, int, float& sum) { add(share.held[i], sum); },
          [&](int64_t item, float& sum) { add(reload(item), sum); });
      if (!range.is_left()) return;
      lift = range.lift();
      factor = range.factor(mean);
      share.each_held([&](int i, int, bool) { share.held[i] = lifted(share.held[i]); });
    }

    template <class Share>
    DEVICE void read(Share& share) {
      Item old[Share::kDepth], weights[Share::kDepth];
      share.each_held([&](int i, int item, bool exists) {
        share.held[i] = input.load(item, exists);
        old[i] = residual.load(item, exists && adds());
      });
      const auto load = [&](int i, int item, bool exists) {
        weights[i] = load_weights(item, exists);
      };
      if constexpr (kAligned) share.each_held(load);
      const float mean = mean_square(
          share, source.args.eps,
          [&](int i, int item, float& sum) {
            share.held[i] = take(item, share.held[i], old[i], sum);
          },
          [&](int64_t item, float& sum) {
            take(item, input.load(item, true), residual.load(item, adds()), sum);
          });
      factor = device::rsqrt(mean);
      if constexpr (kMayLeaveRange) {
        const SquaresRange range(mean);
        if (__builtin_expect(share.group.any_in_warp(range.is_left()), false))
          rescale(share, range);
      }
      if constexpr (!kAligned) share.each_held(load);  // no registers were free for them
      share.each_held([&](int i, int item, bool exists) {
        share.held[i] = scaled(share.held[i], weights[i], item, exists);
      });
    }
  };

  DEVICE At weights_from(int item) const {
    At weight(static_cast<const T*>(args.weight), item, args.hidden);
    if constexpr (kMayWiden) weight.first += widens() ? item * At::N : 0;
    return weight;
  }

  DEVICE Reader at(int64_t row, int item) const {
    const RowFinder::Place place = rows.find(row);
    return {*this, At(place.in<T>(args.input), item, args.hidden),
            At(place.in<T>(args.residual), item, args.hidden), weights_from(item), 0};
  }
};

template <class T, bool kAligned>
struct Store {
  Rows out;
  RowFinder rows;
  int64_t hidden;

  struct Writer {
    Cursor<T, kAligned> out;

    template <class Use>
    DEVICE auto addresses(Use use) {
      return use(out.first);
    }
    DEVICE void prepare() {}

    template <class Share, class Reader>
    DEVICE void write(const Share& share, const Reader& reader) const {
      share.each(reader, [&](int64_t item, const auto& values) { out.store(item, values); });
    }
  };

  DEVICE Writer at(int64_t row, int item) const {
    return {{rows.find(row).template in<T>(out), item, hidden}};
  }
};

// For aligned rows that fit the registers, with a weight. `other` is the output, or with kAdds the
// residual, and the norm is then in place.
template <class T, bool kAdds, int kLanes, int kDepth>
struct LeanNorm : RowTeams<kLanes> {
  using Source = Normalised<T, true, RmsNormArgs>;
  T *input, *other;
  const T* weight;
  uint32_t input_stride, other_stride, rows;
  int32_t items;
  float eps, per_column;

  DEVICE void operator()(typename Group<kLanes>::Shared& shared) const {
    const int member = Group<kLanes>::member();
    const uint32_t row = LeanNorm::template own_row<uint32_t>();
    // With no reach, the reader loops over no items past those that it holds.
    Share<typename Source::Item, kLanes, kDepth> share{
        Group<kLanes>(shared), 0, LeanNorm::kBlock || row < rows ? items - member : 0};
    // The reader only asks whether these are null, which the compiler so knows.
    Source source{};
    source.args.weight = reinterpret_cast<void*>(uintptr_t{16});
    source.args.residual.data = reinterpret_cast<void*>(uintptr_t{kAdds ? 16u : 0u});
    source.args.eps = eps;
    source.per_column = per_column;
    const typename Source::At own_input(lean_row(input, row, input_stride), member, 0),
        own_other(lean_row(other, row, other_stride), member, 0);
    typename Source::Reader reader{source, own_input, own_other, {weight, member, 0}, 0};
    await_inputs(own_input.first, own_other.first);
    reader.read(share);
    share.each_held([&](int i, int item, bool exists) {
      if (exists) (kAdds ? own_input : own_other).store(item, share.held[i]);
    });
  }
};

template <class T>
bool try_lean(const RmsNormArgs& args, Context& context) {
  const Rows& other = args.residual.data ? args.residual : args.out;
  const int64_t rows = args.outer.rows, items = args.hidden / kWide<T>;
  if (!args.weight || args.outer.middle > 1 || !is_held_whole(items) ||
      (args.residual.data && args.out.data != args.input.data) ||
      !suits_lean(rows, args.input.outer_stride, other.outer_stride)) {
    return false;
  }
  const auto run = [&](auto adds) {
    launch_teams<true>(rows, items, 1, context, [&](auto lanes, auto depth) {
      return LeanNorm<T, decltype(adds)::value, lanes, depth>{{},
                                                              static_cast<T*>(args.input.data),
                                                              static_cast<T*>(other.data),
                                                              static_cast<const T*>(args.weight),
                                                              uint32_t(args.input.outer_stride),
                                                              uint32_t(other.outer_stride),
                                                              uint32_t(rows),
                                                              int32_t(items),
                                                              args.eps,
                                                              float(1.0 / args.hidden)};
    });
  };
  args.residual.data ? run(std::true_type{}) : run(std::false_type{});
  return true;
}

bool wide_inputs(const RmsNormArgs& args) {
  return wide_rows(args.type, args.input, args.hidden) && wide_rows(args.type, args.residual) &&
         aligned(16, 1, args.weight);
}

template <class T, bool kAligned, class Args, class Sink>
void launch_pass(const Args& args, const Sink& sink, Context& context) {
  const Normalised<T, kAligned, Args> source{args, RowFinder(args.outer), float(1.0 / args.hidden)};
  launch_row_pass<(kAligned && kWide<T> == 8)>(source, sink, args.outer.rows,
                                               ceil_div(args.hidden, kWide<T>), 1, context);
}

template <class Args>
void launch_norm(const Args& args, Context& context) {
  with_pack(args.type, wide_inputs(args) && wide_rows(args.type, args.out),
            [&](auto element, auto count) {
              using T = decltype(element);
              constexpr bool kAligned = decltype(count)::value > 1;
              if constexpr (decltype(count)::value == 8 && std::is_same_v<Args, RmsNormArgs>) {
                if (try_lean<T>(args, context)) return;
              }
              launch_pass<T, kAligned>(
                  args, Store<T, kAligned>{args.out, RowFinder(args.outer), args.hidden}, context);
            });
}

template <class Args>
void launch_norm_fp8(const Args& args, Context& context) {
  // A run of one column asks for the narrow codec.
  with_codec(args.quant, wide_inputs(args.norm) ? args.norm.hidden : 1, context, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kElements > 1) {
      const RowScale<Codec> sink{codec, args.quant.scale, args.quant.scale_ub, true};
      launch_pass<typename Codec::Element, true>(args.norm, sink, context);
    } else {
      Args steps = args;
      steps.quant.input = scratch_input(args.quant, context);
      steps.norm.out = as_rows(steps.quant.input);
      launch_norm(steps.norm, context);
      launch(steps.quant, context);
    }
  });
}

// One kernel, for the plain norm of 16-bit rows that a block holds, and the groups of fp8 weights.
bool try_blocks(const NormGroupFp8Args& args, Context& context) {
  const RmsNormArgs& norm = args.norm;
  const Fp8PerGroupArgs& quant = args.quant;
  const int64_t items = norm.hidden / 8;
  bool launched = false;
  if (!args.is_plain() || quant.group_size != kFp8Block || !wide_inputs(norm) ||
      items <= kShortItems || !is_held_whole(items)) {
    return false;
  }
  with_codec(quant, kFp8Block, context, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kElements == 8) {
      using Source = Normalised<typename Codec::Element, true, RmsNormArgs>;
      const Source source{norm, RowFinder(norm.outer), float(1.0 / norm.hidden)};
      const GroupsInRow<Codec> sink{codec, quant.scales, quant.scale_row_stride,
                                    quant.scale_column_stride, quant.power_of_two};
      launch_row_pass<true, false, false>(source, sink, quant.rows, items, 1, context);
      launched = true;
    }
  });
  return launched;
}

}  // namespace

void launch(const NormGroupFp8Args& args, Context& context) {
  if (try_blocks(args, context)) return;
  NormGroupFp8Args steps = args;
  steps.quant.input = scratch_input(args.quant, context);
  steps.norm.out = as_rows(steps.quant.input);
  args.is_plain() ? launch_norm<RmsNormArgs>(steps.norm, context)
                  : launch_norm(steps.norm, context);
  launch(steps.quant, context);
}

void launch(const RmsNormArgs& args, Context& context) { launch_norm(args, context); }
void launch(const OffsetNormArgs& args, Context& context) { launch_norm(args, context); }
void launch(const RmsNormFp8Args& args, Context& context) { launch_norm_fp8(args, context); }
void launch(const OffsetNormFp8Args& args, Context& context) { launch_norm_fp8(args, context); }

}  // namespace llm_kernels
