// A convolution as matmuls with a matrix of patches (im2col): a row for each channel and tap, and a
// column for each place in each sample. Only a block of that matrix ever exists, in the thread's
// cache.
#include "core/ops/convolution_sizes.h"
#include "kernels/cpu/blas.h"
#include "kernels/cpu/library.h"
#include "kernels/cpu/winograd.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace {

using codegen::divide_up;
using enum Convolution::Part;
using Triple = std::array<int64_t, kMostSpatialDims>;

constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockColumns = 448;

Triple in_three_dimensions(const Shape& numbers, int64_t fill) {
  Triple all = {fill, fill, fill};
  std::copy(numbers.rbegin(), numbers.rend(), all.rbegin());
  return all;
}

template <typename T>
class Convolve : public Kernel {
 public:
  Convolve(const Call& call, CpuContext& context)
      : c_(call),
        context_(context),
        image_(in_three_dimensions(c_.spatial(kX), 1)),
        window_(in_three_dimensions(c_.spatial(kW), 1)),
        result_(in_three_dimensions(c_.spatial(kY), 1)),
        stride_(in_three_dimensions(c_.stride, 1)),
        padding_(in_three_dimensions(c_.padding, 0)),
        dilation_(in_three_dimensions(c_.dilation, 1)),
        pixels_(element_count(c_.spatial(kX))),
        taps_(element_count(c_.spatial(kW))),
        places_(element_count(c_.spatial(kY))),
        rows_(c_.channels() * taps_),
        columns_(c_.batch() * places_),
        threads_(context.threads_for(element_count(c_.as_product()) / 16)) {
    context.reserve_scratch((kBlockRows + c_.outputs()) * kBlockColumns * sizeof(T));
    if (c_.wanted == kW)
      copies_.resize((shares(c_.groups() * divide_up(rows_, kBlockRows), columns_) - 1) *
                     element_count(c_.shapes[kW]));
  }

  void launch(const Operands& operands) override {
    const std::array given = {operands.inputs[0], operands.inputs[1], operands.outputs[0]};
    for (size_t k = 0; k < given.size(); ++k) data_[c_.order[k]] = reinterpret_cast<T*>(given[k]);
    c_.wanted == kY ? forward() : c_.wanted == kX ? to_image() : to_weights();
  }

 private:
  // Some columns of one group, and a thread's room for them.
  struct Block {
    int64_t group;
    Range columns;
    Matrix<T> patches;
    Matrix<T> outputs;
  };

  Block block(int64_t group, Range columns, int thread) const {
    T* scratch = reinterpret_cast<T*>(context_.scratch[thread].data());
    return {group,
            columns,
            {scratch, kBlockColumns},
            {scratch + kBlockRows * kBlockColumns, kBlockColumns}};
  }

  template <typename Work>
  static void in_parts(Range range, int64_t most, const Work& work) {
    const int64_t parts = divide_up(range.size(), most);
    for (int64_t i = 0; i < parts; ++i) {
      const Range part = part_of(range.size(), parts, i);
      work(Range{range.begin + part.begin, range.begin + part.end});
    }
  }

  // How many parts of each of `tasks` give every thread work.
  int64_t shares(int64_t tasks, int64_t most) const {
    return std::min(divide_up(threads_, tasks), most);
  }

  Matrix<T> weights(T* all, int64_t group) const {
    return {all + group * c_.outputs() * rows_, rows_};
  }

  void forward() {
    const int64_t parts =
        std::min(divide_up(divide_up(columns_, kBlockColumns), threads_) * threads_, columns_);
    context_.pool.run(c_.groups() * parts, [&](int64_t task, int thread) {
      const Block b = block(task / parts, part_of(columns_, parts, task % parts), thread);
      in_parts({0, rows_}, kBlockRows, [&](Range rows) {
        move_patches<false>(b, rows);
        multiply<T>({c_.outputs(), b.columns.size(), rows.size()},
                    weights(data_[kW], b.group).from(0, rows.begin), b.patches, b.outputs,
                    rows.begin > 0);
      });
      move_outputs<true>(b);
    });
  }

  // Patches overlap, so a task has some channels of whole samples to itself.
  void to_image() {
    const int64_t runs =
        std::min(c_.batch(), divide_up(divide_up(columns_, kBlockColumns), threads_) * threads_);
    const int64_t parts = shares(c_.groups() * runs, c_.channels());
    context_.pool.run(c_.groups() * runs * parts, [&](int64_t task, int thread) {
      const int64_t group = task / parts / runs;
      const Range samples = part_of(c_.batch(), runs, task / parts % runs);
      const Range channels = part_of(c_.channels(), parts, task % parts);
      for (int64_t n = samples.begin; n < samples.end; ++n)
        std::fill_n(channel(n, group, channels.begin), channels.size() * pixels_, T{0});
      in_parts({samples.begin * places_, samples.end * places_}, kBlockColumns, [&](Range columns) {
        const Block b = block(group, columns, thread);
        move_outputs<false>(b);
        in_parts({channels.begin * taps_, channels.end * taps_}, kBlockRows, [&](Range rows) {
          multiply<T>({rows.size(), columns.size(), c_.outputs()},
                      weights(data_[kW], group).transposed().from(rows.begin), b.outputs, b.patches,
                      false);
          move_patches<true>(b, rows);
        });
      });
    });
  }

  // Few weights leave threads idle. Those then sum other columns, each into its own copy.
  void to_weights() {
    const int64_t blocks = divide_up(rows_, kBlockRows);
    const int64_t size = element_count(c_.shapes[kW]);
    const int64_t copies = 1 + std::ssize(copies_) / size;
    const int64_t parts =
        copies > 1 ? blocks : std::min(divide_up(blocks, threads_) * threads_, rows_);
    context_.pool.run(c_.groups() * parts * copies, [&](int64_t task, int thread) {
      const int64_t copy = task % copies;
      const int64_t group = task / copies / parts;
      const Range rows = part_of(rows_, parts, task / copies % parts);
      const Range own = part_of(columns_, copies, copy);
      const Matrix<T> sum = weights(copy == 0 ? data_[kW] : &copies_[(copy - 1) * size], group);
      in_parts(own, kBlockColumns, [&](Range columns) {
        const Block b = block(group, columns, thread);
        move_outputs<false>(b);
        move_patches<false>(b, rows);
        multiply<T>({c_.outputs(), rows.size(), columns.size()}, b.outputs, b.patches.transposed(),
                    sum.from(0, rows.begin), columns.begin > own.begin);
      });
    });
    for (size_t i = 0; i < copies_.size(); ++i) data_[kW][i % size] += copies_[i];
  }

  T* channel(int64_t sample, int64_t group, int64_t number) const {
    return data_[kX] + ((sample * c_.groups() + group) * c_.channels() + number) * pixels_;
  }

  // Copies the block's columns out of y, or back.
  template <bool kBack>
  void move_outputs(const Block& b) const {
    for (int64_t column = b.columns.begin; column < b.columns.end;) {
      const int64_t place = column % places_;
      const int64_t count = std::min(places_ - place, b.columns.end - column);
      T* y =
          data_[kY] + (column / places_ * c_.groups() + b.group) * c_.outputs() * places_ + place;
      for (int64_t k = 0; k < c_.outputs(); ++k, y += places_) {
        T* own = b.outputs.row(k) + column - b.columns.begin;
        std::copy_n(kBack ? own : y, count, kBack ? y : own);
      }
      column += count;
    }
  }

  // Copies the block's patches out of x, or adds them to it. It goes by lines of the result, along
  // which a tap reads evenly spaced elements.
  template <bool kBack>
  void move_patches(const Block& b, Range rows) const {
    const int64_t step = stride_[2];
    for (int64_t column = b.columns.begin; column < b.columns.end;) {
      const int64_t line = column / result_[2];
      const Triple at = {line / result_[1] % result_[0], line % result_[1], column % result_[2]};
      const int64_t count = std::min(result_[2] - at[2], b.columns.end - column);
      for (int64_t first = rows.begin; first < std::min(rows.end, rows.begin + taps_); ++first) {
        const int64_t tap = first % taps_;
        const Triple offset = {tap / window_[2] / window_[1], tap / window_[2] % window_[1],
                               tap % window_[2]};
        Triple from{};
        for (size_t d = 0; d < from.size(); ++d)
          from[d] = at[d] * stride_[d] + offset[d] * dilation_[d] - padding_[d];
        const bool inside =
            from[0] >= 0 && from[0] < image_[0] && from[1] >= 0 && from[1] < image_[1];
        const auto before = [&](int64_t end) {
          return inside ? std::clamp<int64_t>(divide_up(end - from[2], step), 0, count) : 0;
        };
        const Range valid = {before(0), before(image_[2])};
        const int64_t start =
            (from[0] * image_[1] + from[1]) * image_[2] + from[2] + valid.begin * step;
        T* x = channel(column / places_, b.group, first / taps_) + (valid.size() > 0 ? start : 0);
        for (int64_t row = first; row < rows.end; row += taps_, x += pixels_)
          move_line<kBack>(x, step, b.patches.row(row - rows.begin) + column - b.columns.begin,
                           valid, count);
      }
      column += count;
    }
  }

  template <bool kBack>
  static void move_line(T* __restrict x, int64_t step, T* __restrict line, Range valid,
                        int64_t count) {
    const auto move = [&](auto spacing) {
      for (int64_t i = 0; i < valid.size(); ++i) {
        if constexpr (kBack) {
          x[i * spacing] += line[valid.begin + i];
        } else {
          line[valid.begin + i] = x[i * spacing];
        }
      }
    };
    step == 1   ? move(std::integral_constant<int64_t, 1>())
    : step == 2 ? move(std::integral_constant<int64_t, 2>())
                : move(step);
    if (kBack) return;
    for (int64_t i = 0; i < valid.begin; ++i) line[i] = 0;
    for (int64_t i = valid.end; i < count; ++i) line[i] = 0;
  }

  Convolution c_;
  CpuContext& context_;
  Triple image_, window_, result_, stride_, padding_, dilation_;
  int64_t pixels_, taps_, places_, rows_, columns_, threads_;
  std::array<T*, 3> data_{};
  std::vector<T> copies_;
};

}  // namespace

CpuKernelEntry cpu_convolution() {
  return {CallKind("convolve"), [](const Call& call, CpuContext& context) {
            return has_flag(call, "winograd") ? make_cpu_winograd(call, context)
                                              : make_float_kernel<Convolve>(call, context);
          }};
}

}  // namespace shardwright::internal
