// A convolution as matmuls with a matrix of patches (im2col): a row for each place in each sample,
// and a column for each tap and channel. Only a block of that matrix ever exists, in the thread's
// cache. The tensors are channels-last, so y and w are matrices as they lie.
#include <algorithm>
#include <functional>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/convolution_window.h"
#include "kernels/cpu/direct_convolution.h"
#include "kernels/cpu/library.h"
#include "kernels/cpu/winograd.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace {

using codegen::divide_up;
using enum Convolution::Part;

constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockColumns = 384;

template <typename T>
class Convolve : public Kernel {
 public:
  Convolve(const Call& call, CpuContext& context)
      : c_(call),
        window_(c_),
        context_(context),
        groups_(c_.groups()),
        channels_(c_.channels()),
        outputs_(c_.outputs()),
        places_(ConvolutionWindow::volume(window_.result)),
        rows_(c_.batch() * places_),
        columns_(ConvolutionWindow::volume(window_.taps) * channels_),
        threads_(context.threads_for(element_count(c_.as_product()) / 16)) {
    context.reserve_scratch(kBlockRows * kBlockColumns * sizeof(T));
    if (c_.wanted == kW)
      copies_.resize((shares(groups_ * divide_up(columns_, kBlockColumns), rows_) - 1) *
                     element_count(c_.shapes[kW]));
  }

  void launch(const Operands& operands) override {
    const std::array given = {operands.inputs[0], operands.inputs[1], operands.outputs[0]};
    for (size_t k = 0; k < given.size(); ++k) data_[c_.order[k]] = reinterpret_cast<T*>(given[k]);
    c_.wanted == kY ? forward() : c_.wanted == kX ? to_image() : to_weights();
  }

 private:
  // A part of one group's matrix of patches, and a thread's room for it.
  struct Block {
    int64_t group;
    Range rows;
    Range columns;
    Matrix<T> patches;
  };

  Block block(int64_t group, Range rows, Range columns, int thread) const {
    T* scratch = reinterpret_cast<T*>(context_.scratch[thread].data());
    return {group, rows, columns, {scratch, columns.size()}};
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

  // The parts of w and y that go with a block. Each has a row or a column for each output.
  Matrix<T> weights(T* all, const Block& b) const {
    return {all + b.group * outputs_ * columns_ + b.columns.begin, columns_};
  }

  Matrix<T> results(const Block& b) const {
    return {data_[kY] + (b.rows.begin * groups_ + b.group) * outputs_, groups_ * outputs_};
  }

  void forward() {
    const int64_t parts =
        std::min(divide_up(divide_up(rows_, kBlockRows), threads_) * threads_, rows_);
    context_.pool.run(groups_ * parts, [&](int64_t task, int thread) {
      in_parts({0, columns_}, kBlockColumns, [&](Range columns) {
        const Block b = block(task / parts, part_of(rows_, parts, task % parts), columns, thread);
        move_patches<false>(b);
        multiply<T>({b.rows.size(), outputs_, columns.size()}, b.patches,
                    weights(data_[kW], b).transposed(), results(b), columns.begin > 0);
      });
    });
  }

  // Patches overlap, so a task has some channels of whole samples to itself.
  void to_image() {
    const int64_t runs =
        std::min(c_.batch(), divide_up(divide_up(rows_, kBlockRows), threads_) * threads_);
    const int64_t parts = shares(groups_ * runs, channels_);
    const auto work = [&](int64_t task, int thread) {
      const int64_t group = task / parts / runs;
      const Range samples = part_of(c_.batch(), runs, task / parts % runs);
      const Range channels = part_of(channels_, parts, task % parts);
      clear_image(samples, group * channels_ + channels.begin, channels.size());
      in_parts({samples.begin * places_, samples.end * places_}, kBlockRows, [&](Range rows) {
        const auto add = [&](Range columns) {
          const Block b = block(group, rows, columns, thread);
          multiply<T>({rows.size(), columns.size(), outputs_}, results(b), weights(data_[kW], b),
                      b.patches, false);
          move_patches<true>(b);
        };
        if (parts == 1) return in_parts({0, columns_}, kBlockColumns, add);
        for (int64_t first = 0; first < columns_; first += channels_)
          in_parts({first + channels.begin, first + channels.end}, kBlockColumns, add);
      });
    };
    context_.pool.run(groups_ * runs * parts, std::cref(work));
  }

  void clear_image(Range samples, int64_t first, int64_t count) const {
    const int64_t width = groups_ * channels_;
    const int64_t in_sample = ConvolutionWindow::volume(window_.image);
    const int64_t pixels = samples.size() * in_sample;
    T* start = data_[kX] + samples.begin * in_sample * width + first;
    if (count == width) {
      std::fill_n(start, pixels * width, T{0});
      return;
    }
    for (int64_t pixel = 0; pixel < pixels; ++pixel)
      std::fill_n(start + pixel * width, count, T{0});
  }

  // Few weights leave threads idle. Those then sum other rows, each into its own copy.
  void to_weights() {
    const int64_t blocks = divide_up(columns_, kBlockColumns);
    const int64_t size = element_count(c_.shapes[kW]);
    const int64_t copies = 1 + std::ssize(copies_) / size;
    const int64_t parts =
        copies > 1 ? blocks : std::min(divide_up(blocks, threads_) * threads_, columns_);
    const auto work = [&](int64_t task, int thread) {
      const int64_t copy = task % copies;
      const Range columns = part_of(columns_, parts, task / copies % parts);
      const Range own = part_of(rows_, copies, copy);
      T* sum = copy == 0 ? data_[kW] : &copies_[(copy - 1) * size];
      in_parts(own, kBlockRows, [&](Range rows) {
        const Block b = block(task / copies / parts, rows, columns, thread);
        move_patches<false>(b);
        multiply<T>({outputs_, columns.size(), rows.size()}, results(b).transposed(), b.patches,
                    weights(sum, b), rows.begin > own.begin);
      });
    };
    context_.pool.run(groups_ * parts * copies, std::cref(work));
    for (size_t first = 0; first < copies_.size(); first += size)
      std::transform(data_[kW], data_[kW] + size, &copies_[first], data_[kW], std::plus<>());
  }

  // Copies the block's patches out of x, or adds them to it. It goes by lines of the window.
  template <bool kBack>
  void move_patches(const Block& b) const {
    const ConvolutionWindow& w = window_;
    const int64_t width = groups_ * channels_;
    const int64_t line_columns = w.taps[2] * channels_;
    const Range lines = {b.columns.begin / line_columns, divide_up(b.columns.end, line_columns)};
    const std::array first_tap = {lines.begin / w.taps[1], lines.begin % w.taps[1]};
    for (int64_t row = b.rows.begin; row < b.rows.end; ++row) {
      const int64_t sample = row / places_;
      const int64_t result_line = row % places_ / w.result[2];
      const std::array at = {result_line / w.result[1], result_line % w.result[1]};
      const int64_t start = w.place_read(2, row % w.result[2], 0);
      const bool is_one_piece =
          groups_ == 1 && w.dilation[2] == 1 && start >= 0 && start + w.taps[2] <= w.image[2];
      const int64_t piece = is_one_piece ? line_columns : channels_;
      T* patch = b.patches.row(row - b.rows.begin);
      std::array tap = first_tap;
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        const int64_t plane = w.place_read(0, at[0], tap[0]);
        const int64_t height = w.place_read(1, at[1], tap[1]);
        if (++tap[1] == w.taps[1]) tap = {tap[0] + 1, 0};
        const bool inside = w.is_in_image(0, plane) && w.is_in_image(1, height);
        const int64_t pixel = ((sample * w.image[0] + plane) * w.image[1] + height) * w.image[2];
        int64_t place = start;
        for (int64_t first = line * line_columns; first < (line + 1) * line_columns;
             first += piece, place += w.dilation[2]) {
          const int64_t begin = std::max(first, b.columns.begin);
          const int64_t count = std::min(first + piece, b.columns.end) - begin;
          if (count <= 0) continue;
          T* own = patch + (begin - b.columns.begin);
          if (inside && w.is_in_image(2, place)) {
            T* x = data_[kX] + (pixel + place) * width + b.group * channels_ + (begin - first);
            kBack ? std::transform(x, x + count, own, x, std::plus<>())
                  : std::copy_n(x, count, own);
          } else if (!kBack) {
            std::fill_n(own, count, T{0});
          }
        }
      }
    }
  }

  Convolution c_;
  ConvolutionWindow window_;
  CpuContext& context_;
  int64_t groups_, channels_, outputs_, places_, rows_, columns_, threads_;
  std::array<T*, 3> data_{};
  std::vector<T> copies_;
};

std::shared_ptr<Kernel> make_cpu_convolution(const Call& call, CpuContext& context) {
  if (has_flag(call, "winograd")) return make_cpu_winograd(call, context);
  if (suits_direct_convolution(Convolution(call))) return make_direct_convolution(call, context);
  return make_float_kernel<Convolve>(call, context);
}

}  // namespace

CpuKernelEntry cpu_convolution() { return {CallKind("convolve"), make_cpu_convolution}; }

}  // namespace shardwright::internal
