// Direct convolution of channels-last tensors, with a vector of channels in each register.
//
// The kernel fills a target image from a source image: y from x or, for x's gradient, x from y. It
// takes a run of up to eight places of one line of the target at a time. Tables that are made once
// list, for each run, the taps that reach it and which of its places they reach, so padding,
// strides and dilation cost nothing in the loops. With 3 taps, a stride of 2 and a padding of 1:
//
//     run of the target    taps, and the places of the source that they read
//     y[0, 1, 2]           0: x[-, 1, 3]   1: x[0, 2, 4]   2: x[1, 3, 5]
//     x[0, 2, 4]           1: y[0, 1, 2]
//     x[1, 3, 5]           0: y[1, 2, -]   2: y[0, 1, 2]
//
// A depthwise convolution multiplies vectors of channels. In any other, each channel of the source
// multiplies a vector of its group's weights. The weights' gradient walks the tables of y.
#include "kernels/cpu/direct_convolution.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/convolution_window.h"
#include "kernels/cpu/vector_code.h"

namespace shardwright::internal {
namespace {

// Eight sums hide the latency of a multiply-add, and leave registers free on any processor.
constexpr int kRunLength = 8;
constexpr uint32_t kWholeRun = (1U << kRunLength) - 1;
constexpr size_t kCacheLine = 64;

// Offsets count elements, and are summed over the three dimensions.
struct RunTap {
  int64_t source = 0;  // For the run's first place, even if the tap does not reach that one.
  int64_t weight = 0;
  uint32_t places = 0;  // A bit for each place that it reaches.
};

// Evenly spaced places of the target along one dimension. Only the last has runs of more than one.
struct PlaceRun {
  int64_t target = 0;
  int length = 0;
  std::vector<RunTap> taps;
};

// The channels that vectors of one width cover: the same range of each group.
struct ChannelSpan {
  int64_t groups = 1;
  int64_t sources = 1;  // A group's channels in the source, or 1 if it is depthwise.
  int64_t targets = 1;
  Range range;
  int64_t source_step = 0;  // From one place of a run to the next.
  int64_t target_step = 0;
};

// The weights are packed as [tap, channel of the source's group, channel of the target].
template <typename T>
struct RunOperands {
  const T* source;
  T* target;
  T* weights;
  std::span<const RunTap> lines;
  const PlaceRun* run;
};

template <typename T, int kLanes>
struct ChannelVector {
  using Type [[gnu::vector_size(kLanes * sizeof(T)), gnu::aligned(sizeof(T)), gnu::may_alias]] = T;
};

// One vector of the target's channels, at each place of a run.
template <typename T, int kLanes, bool kDepthwise, bool kToWeights>
class RunVectors {
 public:
  using Vector = typename ChannelVector<T, kLanes>::Type;

  [[gnu::always_inline]] static void compute(const RunOperands<T>& in, const ChannelSpan& span,
                                             int64_t source_channel, int64_t target_channel) {
    const int length = in.run->length;
    const int64_t step = span.source_step;
    const int64_t pitch = span.groups * span.targets;
    T* target = in.target + in.run->target + target_channel;
    Vector own[kRunLength];
#pragma GCC unroll kRunLength
    for (int i = 0; i < kRunLength; ++i) {
      own[i] = Vector{};
      if (kToWeights && i < length)
        own[i] = *reinterpret_cast<Vector*>(target + i * span.target_step);
    }
    const int64_t sources = kDepthwise ? 1 : span.sources;
    const std::span<const RunTap> taps = in.run->taps;
    for (const RunTap& line : in.lines) {
      const T* line_source = in.source + line.source + source_channel;
      T* line_weights = in.weights + line.weight + target_channel;
      for (const RunTap& tap : taps) {
        T* weights = line_weights + tap.weight;
        const uint32_t places = tap.places;
        // The first branch is the second with no tests in it.
        if (places == kWholeRun) {
          for (int64_t j = 0; j < sources; ++j, weights += pitch)
            apply(own, line_source + tap.source + j, step, weights, kWholeRun);
        } else {
          for (int64_t j = 0; j < sources; ++j, weights += pitch)
            apply(own, line_source + tap.source + j, step, weights, places);
        }
      }
    }
#pragma GCC unroll kRunLength
    for (int i = 0; i < kRunLength; ++i) {
      if (!kToWeights && i < length)
        *reinterpret_cast<Vector*>(target + i * span.target_step) = own[i];
    }
  }

 private:
  [[gnu::always_inline]] static void apply(Vector* own, const T* element, int64_t step, T* weights,
                                           uint32_t places) {
    Vector& stored = *reinterpret_cast<Vector*>(weights);
    Vector weight = {};
    if constexpr (!kToWeights) weight = stored;
#pragma GCC unroll kRunLength
    for (int i = 0; i < kRunLength; ++i, element += step) {
      // Otherwise the compiler keeps a pointer for each place, and runs out of registers.
      asm("" : "+r"(element));
      if ((places >> i & 1) == 0) continue;
      Vector& sum = kToWeights ? weight : own[i];
      const Vector& factor = kToWeights ? own[i] : weight;
      if constexpr (kDepthwise) {
        sum += factor * *reinterpret_cast<const Vector*>(element);
      } else {
        sum += factor * *element;
      }
    }
    if constexpr (kToWeights) stored += weight;
  }
};

template <typename T, int kLanes, bool kDepthwise, bool kToWeights>
SHARDWRIGHT_FOR_EACH_CPU void convolve_run(const RunOperands<T>& in, const ChannelSpan& span) {
  for (int64_t group = 0; group < span.groups; ++group) {
    for (int64_t first = span.range.begin; first < span.range.end; first += kLanes) {
      RunVectors<T, kLanes, kDepthwise, kToWeights>::compute(
          in, span, kDepthwise ? first : group * span.sources, group * span.targets + first);
    }
  }
}

int64_t widest_vector_bytes() {
#if defined(__x86_64__) && !defined(__clang__)
  if (__builtin_cpu_supports("avx512vl")) return 64;
  if (__builtin_cpu_supports("avx2")) return 32;
#endif
  return 16;
}

template <typename T>
class DirectConvolution : public Kernel {
 public:
  DirectConvolution(const Call& call, CpuContext& context)
      : c_(call),
        window_(c_),
        context_(context),
        source_(c_.wanted == Convolution::kX ? Convolution::kY : Convolution::kX),
        target_(c_.wanted == Convolution::kX ? Convolution::kX : Convolution::kY),
        weight_count_(element_count(c_.shapes[Convolution::kW])),
        lines_(c_.batch() * places(target_)[0] * places(target_)[1]) {
    // A multiply-add in a vector is a small part of a simple operation.
    const int64_t threads = context.threads_for(element_count(c_.as_product()) / 8);
    // Each task of the weights' gradient needs its own sums. Others are smaller, to even out.
    tasks_ = std::min(lines_, c_.wanted == Convolution::kW || threads == 1 ? threads : 8 * threads);
    context.reserve_scratch(weight_count_ * sizeof(T) + kCacheLine);
    runs_ = runs_along(2);
    const std::vector<PlaceRun> rows = runs_along(1);
    for (const PlaceRun& plane : runs_along(0)) {
      for (const PlaceRun& row : rows) sample_lines_.push_back(line_at(plane, row));
    }
    cover_channels<64 / sizeof(T)>(0);
  }

  void launch(const Operands& operands) override {
    const std::array given = {operands.inputs[0], operands.inputs[1], operands.outputs[0]};
    for (size_t k = 0; k < given.size(); ++k) data_[c_.order[k]] = reinterpret_cast<T*>(given[k]);
    T* const weights = data_[Convolution::kW];
    if (c_.wanted != Convolution::kW) {
      T* packed = packed_weights(0);
      for_each_weight([&](int64_t own, int64_t in_pack) { packed[in_pack] = weights[own]; });
      context_.pool.run(tasks_, [&](int64_t task, int) { convolve_lines(task, packed); });
      return;
    }
    context_.pool.run(tasks_, [&](int64_t task, int) {
      std::fill_n(packed_weights(task), weight_count_, T{0});
      convolve_lines(task, packed_weights(task));
    });
    T* sums = packed_weights(0);
    for (int64_t task = 1; task < tasks_; ++task)
      std::transform(sums, sums + weight_count_, packed_weights(task), sums, std::plus<>());
    for_each_weight([&](int64_t own, int64_t in_pack) { weights[own] = sums[in_pack]; });
  }

 private:
  struct Pass {
    ChannelSpan span;
    void (*convolve)(const RunOperands<T>&, const ChannelSpan&);
  };

  const ConvolutionWindow::Triple& places(Convolution::Part part) const {
    return part == Convolution::kX ? window_.image : window_.result;
  }

  int64_t width(Convolution::Part part) const { return c_.shapes[part][1]; }

  // The place of the source that a tap brings to a place of the target, if the stride has one.
  std::optional<int64_t> source_place(size_t d, int64_t place, int64_t tap) const {
    if (target_ == Convolution::kY) return window_.place_read(d, place, tap);
    const int64_t start = place - window_.place_read(d, 0, tap);
    if (start % window_.stride[d] != 0) return std::nullopt;
    return start / window_.stride[d];
  }

  // Along a run, the places of y are adjacent and those of x a stride apart.
  int64_t spacing(Convolution::Part part, size_t d) const {
    return part == Convolution::kX ? window_.stride[d] : 1;
  }

  std::vector<PlaceRun> runs_along(size_t d) const {
    int64_t source_stride = width(source_);
    int64_t target_stride = width(target_);
    int64_t weight_stride = weight_count_ / ConvolutionWindow::volume(window_.taps);
    for (size_t inner = d + 1; inner < kMostSpatialDims; ++inner) {
      source_stride *= places(source_)[inner];
      target_stride *= places(target_)[inner];
      weight_stride *= window_.taps[inner];
    }
    const int64_t longest = d + 1 == kMostSpatialDims ? kRunLength : 1;
    const int64_t size = places(target_)[d];
    const int64_t apart = spacing(target_, d);
    std::vector<PlaceRun> runs;
    for (int64_t first = 0; first < size; ++first) {
      if (first / apart % longest != 0) continue;
      const int64_t length = std::min(longest, (size - first + apart - 1) / apart);
      PlaceRun run{first * target_stride, static_cast<int>(length), {}};
      for (int64_t tap = 0; tap < window_.taps[d]; ++tap) {
        const std::optional<int64_t> from = source_place(d, first, tap);
        if (!from) continue;
        uint32_t reached = 0;
        for (int i = 0; i < length; ++i) {
          const int64_t place = *from + i * spacing(source_, d);
          if (place >= 0 && place < places(source_)[d]) reached |= 1U << i;
        }
        if (reached != 0) run.taps.push_back({*from * source_stride, tap * weight_stride, reached});
      }
      runs.push_back(std::move(run));
    }
    return runs;
  }

  static PlaceRun line_at(const PlaceRun& plane, const PlaceRun& row) {
    PlaceRun line{plane.target + row.target, 1, {}};
    for (const RunTap& outer : plane.taps) {
      for (const RunTap& inner : row.taps)
        line.taps.push_back({outer.source + inner.source, outer.weight + inner.weight, 1});
    }
    return line;
  }

  // Covers a group's channels from `first` on with ever narrower vectors, as 28 is 16 + 8 + 4.
  template <int kLanes>
  void cover_channels(int64_t first) {
    const bool depthwise = c_.channels() == 1 && c_.outputs() == 1;
    const int64_t groups = depthwise ? 1 : c_.groups();
    const int64_t targets = width(target_) / groups;
    const bool has_width = kLanes * sizeof(T) <= widest_vector_bytes();
    const int64_t end = has_width ? targets - (targets - first) % kLanes : first;
    if (end > first) {
      const ChannelSpan span{.groups = groups,
                             .sources = depthwise ? 1 : width(source_) / groups,
                             .targets = targets,
                             .range = {first, end},
                             .source_step = spacing(source_, 2) * width(source_),
                             .target_step = spacing(target_, 2) * width(target_)};
      if (c_.wanted == Convolution::kW) {
        passes_.push_back({span, depthwise ? convolve_run<T, kLanes, true, true>
                                           : convolve_run<T, kLanes, false, true>});
      } else {
        passes_.push_back({span, depthwise ? convolve_run<T, kLanes, true, false>
                                           : convolve_run<T, kLanes, false, false>});
      }
    }
    if constexpr (kLanes > 1) cover_channels<kLanes / 2>(end);
  }

  T* packed_weights(int64_t number) const {
    void* start = context_.scratch[number].data();
    size_t room = context_.scratch[number].size();
    return static_cast<T*>(std::align(kCacheLine, weight_count_ * sizeof(T), start, room));
  }

  // Calls `visit` with each weight's place in w, and its place in the packed weights.
  template <typename Visit>
  void for_each_weight(const Visit& visit) const {
    const int64_t taps = ConvolutionWindow::volume(window_.taps);
    const int64_t channels = c_.channels();
    const int64_t outputs = c_.outputs();
    const int64_t pitch = width(target_);
    const bool to_y = target_ == Convolution::kY;
    const int64_t tap_stride = weight_count_ / taps;
    const int64_t channel_stride = to_y ? pitch : 1;
    int64_t own = 0;
    for (int64_t k = 0; k < c_.shapes[Convolution::kW][0]; ++k) {
      const int64_t start = to_y ? k : k % outputs * pitch + k / outputs * channels;
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t j = 0; j < channels; ++j)
          visit(own++, start + tap * tap_stride + j * channel_stride);
      }
    }
  }

  static void prefetch(const T* first, int64_t count) {
    for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T))
      __builtin_prefetch(first + i, /*for writing=*/0, /*into the second level=*/2);
  }

  void convolve_lines(int64_t task, T* weights) const {
    const auto sample_size = [&](Convolution::Part part) {
      return ConvolutionWindow::volume(places(part)) * width(part);
    };
    const Range own = part_of(lines_, tasks_, task);
    const int64_t source_line = places(source_)[2] * width(source_);
    const int64_t target_line = places(target_)[2] * width(target_);
    const int64_t source_share = spacing(source_, 1) * source_line / std::ssize(runs_) + 1;
    const int64_t target_share = target_line / std::ssize(runs_) + 1;
    for (int64_t number = own.begin; number < own.end; ++number) {
      const int64_t sample = number / std::ssize(sample_lines_);
      const PlaceRun& line = sample_lines_[number % std::ssize(sample_lines_)];
      RunOperands<T> operands{
          .source = data_[source_] + sample * sample_size(source_),
          .target = data_[target_] + sample * sample_size(target_) + line.target,
          .weights = weights,
          .lines = line.taps,
          .run = nullptr};
      // A run is walked channel by channel, in an order that the processor does not foresee. So
      // each run fetches its share of what the next line will need.
      int64_t last = 0;
      for (const RunTap& tap : line.taps) last = std::max(last, tap.source);
      const T* next_source = operands.source + last + source_line;
      const T* next_target = operands.target + target_line;
      for (const PlaceRun& run : runs_) {
        prefetch(next_source, source_share);
        prefetch(next_target, target_share);
        next_source += source_share;
        next_target += target_share;
        operands.run = &run;
        for (const Pass& pass : passes_) pass.convolve(operands, pass.span);
      }
    }
  }

  Convolution c_;
  ConvolutionWindow window_;
  CpuContext& context_;
  Convolution::Part source_, target_;
  int64_t weight_count_;
  int64_t lines_;  // Of the target, in all samples.
  int64_t tasks_ = 1;
  std::vector<PlaceRun> sample_lines_;  // With the taps of the two outer dimensions.
  std::vector<PlaceRun> runs_;          // Of any line.
  std::vector<Pass> passes_;
  std::array<T*, 3> data_{};
};

}  // namespace

bool suits_direct_convolution(const Convolution& c) {
  // A wider group repays the copies that make it a matmul.
  constexpr int64_t kWidestGroup = 16;
  if (c.groups() > 1 && std::max(c.channels(), c.outputs()) <= kWidestGroup) return true;
  // A picture's few colours would make those copies short. But they fill no vector of x's gradient,
  // and the weights must stay in the first-level cache.
  constexpr int64_t kMostColours = 4;
  constexpr int64_t kMostWeights = 12 << 10;
  return c.channels() <= kMostColours && c.wanted != Convolution::kX &&
         element_count(c.shapes[Convolution::kW]) <= kMostWeights;
}

std::shared_ptr<Kernel> make_direct_convolution(const Call& call, CpuContext& context) {
  return make_float_kernel<DirectConvolution>(call, context);
}

}  // namespace shardwright::internal
