// A 3 x 3 convolution by Winograd's minimal filtering, with a quarter of the multiplications. A
// 6 x 6 patch of x, a filter and a 4 x 4 tile of y each have a linear map to 36 values. There, any
// two of them give the third by 36 matmuls, and the transpose of its map leads back. The
// tensors are channels-last, so each map works on a vector of channels at a time.
#include "kernels/cpu/winograd.h"

#include <algorithm>
#include <array>
#include <functional>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/vector_code.h"
#include "kernels/library/winograd_sizes.h"
#include "kernels/schedule/flat_body.h"

namespace shardwright::internal {
namespace {

using codegen::divide_up;
using enum Convolution::Part;

constexpr int kSide = WinogradSizes::kSide;
constexpr int kValues = kSide * kSide;
constexpr int kLanes = WinogradSizes::kLanes;
constexpr std::array kSides = {kSide, 3, WinogradSizes::kTile};  // Of each part's patches.

using Map = std::array<std::array<double, kSide>, kSide>;

// Polynomials are evaluated at these points and at infinity. They round less than 0, 1 and 2 do.
constexpr std::array<double, kSide - 1> kPoints = {0, 0.625, -0.625, 1.5, -1.5};

constexpr Map map_of(Convolution::Part part) {
  Map map{};
  for (size_t i = 0; i < kSide; ++i) {
    std::array<double, kSide> others = {1};  // The polynomial whose roots are the other points.
    double there = 1;
    for (size_t k = 0; k < kPoints.size(); ++k) {
      if (k == i) continue;
      for (size_t j = kSide; j-- > 0;)
        others[j] = (j > 0 ? others[j - 1] : 0) - kPoints[k] * others[j];
      if (i < kPoints.size()) there *= kPoints[i] - kPoints[k];
    }
    if (part == kX) {
      map[i] = others;
    } else if (i == kPoints.size()) {
      map[i][kSides[part] - 1] = 1;
    } else {
      map[i][0] = part == kW ? 1 / there : 1;
      for (int j = 1; j < kSides[part]; ++j) map[i][j] = map[i][j - 1] * kPoints[i];
    }
  }
  return map;
}

template <typename T>
struct Lanes {
  using Vector [[gnu::vector_size(kLanes * sizeof(T)), gnu::aligned(sizeof(T))]] = T;
  Vector all;
};

// Maps each column of a matrix, and writes it as a row. Twice, that maps both sides.
template <typename T, Convolution::Part kPart, bool kBack, int kColumns>
[[gnu::always_inline]] inline void map_columns(const Lanes<T>* from, Lanes<T>* to) {
  constexpr Map kMap = map_of(kPart);
  constexpr int kGiven = kBack ? kSide : kSides[kPart];
  constexpr int kMade = kBack ? kSides[kPart] : kSide;
  for (int column = 0; column < kColumns; ++column) {
#pragma GCC unroll 6
    for (int i = 0; i < kMade; ++i) {
      Lanes<T> sum{};
#pragma GCC unroll 6
      for (int j = 0; j < kGiven; ++j) {
        const auto weight = static_cast<T>(kBack ? kMap[j][i] : kMap[i][j]);
        if (weight != 0) sum.all += weight * from[j * kColumns + column].all;
      }
      to[column * kMade + i] = sum;
    }
  }
}

// One patch of a part, and its values as [kValues, pitch].
template <typename T>
struct Patch {
  // For each of its pixels, where that pixel's channels begin, or null outside the image.
  std::array<T*, kValues> pixels;
  T* values;
  int64_t pitch;
};

template <typename T, Convolution::Part kPart, bool kBack>
SHARDWRIGHT_FOR_EACH_CPU void map_patch(const Patch<T>& patch, Range channels) {
  constexpr int kOwn = kSides[kPart];
  std::array<Lanes<T>, kValues> square;
  std::array<Lanes<T>, kValues> half;
  for (int64_t first = channels.begin; first < channels.end; first += kLanes) {
    const int64_t count = std::min<int64_t>(channels.end - first, kLanes);
    const auto at = [&](T* row) -> Lanes<T>& { return *reinterpret_cast<Lanes<T>*>(row + first); };
    for (int i = 0; i < (kBack ? kValues : kOwn * kOwn); ++i) {
      T* from = kBack ? patch.values + i * patch.pitch : patch.pixels[i];
      if (kBack || (from != nullptr && count == kLanes)) {
        square[i] = at(from);
        continue;
      }
      square[i] = Lanes<T>{};
      for (int j = 0; from != nullptr && j < count; ++j) square[i].all[j] = from[first + j];
    }
    map_columns<T, kPart, kBack, kBack ? kSide : kOwn>(square.data(), half.data());
    map_columns<T, kPart, kBack, kBack ? kOwn : kSide>(half.data(), square.data());
    // The patches of x overlap, so they are added up.
    constexpr bool kAdds = kBack && kPart == kX;
    for (int i = 0; i < (kBack ? kOwn * kOwn : kValues); ++i) {
      T* to = kBack ? patch.pixels[i] : patch.values + i * patch.pitch;
      if (!kBack || (to != nullptr && count == kLanes)) {
        if constexpr (kAdds) square[i].all += at(to).all;
        at(to) = square[i];
        continue;
      }
      for (int j = 0; to != nullptr && j < count; ++j)
        to[first + j] = kAdds ? to[first + j] + square[i].all[j] : square[i].all[j];
    }
  }
}

template <typename T>
class Winograd : public Kernel {
 public:
  Winograd(const Call& call, CpuContext& context) : c_(call), sizes_(c_), context_(context) {}

  void launch(const Operands& operands) override {
    const std::array given = {operands.inputs[0], operands.inputs[1], operands.outputs[0]};
    for (size_t k = 0; k < given.size(); ++k) data_[c_.order[k]] = reinterpret_cast<T*>(given[k]);
    workspace_ = reinterpret_cast<T*>(operands.workspace);
    if (c_.wanted != kW) map<kW, false>({0, c_.outputs()});
    for (int64_t chunk = 0; chunk < sizes_.chunks; ++chunk) {
      const Range tiles = part_of(sizes_.tiles, sizes_.chunks, chunk);
      if (c_.wanted != kX) map<kX, false>(tiles);
      if (c_.wanted != kY) map<kY, false>(tiles);
      context_.pool.run(kValues, [&](int64_t value, int) { multiply_at(value, tiles); });
      if (c_.wanted == kX) add_to_image(tiles);
      if (c_.wanted == kY) map<kY, true>(tiles);
    }
    if (c_.wanted == kW) map<kW, true>({0, c_.outputs()});
  }

 private:
  // A row for each patch, and a column for each channel.
  Matrix<T> matrix(Convolution::Part part, int64_t value) const {
    const WinogradSizes::Values& own = sizes_.values[part];
    return {workspace_ + own.offset + value * own.pitch, own.patch_stride};
  }

  void multiply_at(int64_t value, Range tiles) const {
    const Matrix<T> x = matrix(kX, value);
    const Matrix<T> w = matrix(kW, value);
    const Matrix<T> y = matrix(kY, value);
    const int64_t n = tiles.size();
    if (c_.wanted == kY) multiply<T>({n, c_.outputs(), c_.channels()}, x, w.transposed(), y, false);
    if (c_.wanted == kX) multiply<T>({n, c_.channels(), c_.outputs()}, y, w, x, false);
    if (c_.wanted == kW)
      multiply<T>({c_.outputs(), c_.channels(), n}, y.transposed(), x, w, tiles.begin > 0);
  }

  // Patch `number`, whose values are in row `row`. Each filter is like an image of one patch.
  Patch<T> patch_of(Convolution::Part part, int64_t number, int64_t row) const {
    const Shape& shape = c_.shapes[part];
    int64_t image = number;
    std::array<int64_t, 2> corner{};
    if (part != kW) {
      image = number / sizes_.across / sizes_.down;
      corner = {number / sizes_.across % sizes_.down, number % sizes_.across};
      for (size_t d = 0; d < corner.size(); ++d)
        corner[d] = corner[d] * kSides[kY] - (part == kX ? c_.padding[d] : 0);
    }
    Patch<T> patch{{}, matrix(part, 0).row(row), sizes_.values[part].pitch};
    T** pixel = patch.pixels.data();
    for (int64_t i = corner[0]; i < corner[0] + kSides[part]; ++i) {
      for (int64_t j = corner[1]; j < corner[1] + kSides[part]; ++j, ++pixel) {
        if (i >= 0 && i < shape[2] && j >= 0 && j < shape[3])
          *pixel = data_[part] + ((image * shape[2] + i) * shape[3] + j) * shape[1];
      }
    }
    return patch;
  }

  int64_t most_tasks() const { return int64_t{4} * context_.pool.threads(); }

  template <Convolution::Part kPart, bool kBack>
  void map(Range patches) const {
    const int64_t tasks = std::min(patches.size(), most_tasks());
    const auto work = [&](int64_t task, int) {
      const Range rows = part_of(patches.size(), tasks, task);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        map_patch<T, kPart, kBack>(patch_of(kPart, patches.begin + row, row),
                                   {0, c_.shapes[kPart][1]});
      }
    };
    context_.pool.run(tasks, std::cref(work));
  }

  // Patches overlap, so a task has some channels of one sample to itself.
  void add_to_image(Range tiles) const {
    const int64_t in_sample = sizes_.down * sizes_.across;
    const Range samples = {tiles.begin / in_sample, divide_up(tiles.end, in_sample)};
    const int64_t vectors = divide_up(c_.channels(), kLanes);
    const int64_t parts = std::min(divide_up(context_.pool.threads(), samples.size()), vectors);
    const int64_t size = element_count(c_.shapes[kX]) / c_.batch();
    // A sample is cleared with its first tile, just before its sums need it in the cache.
    const auto clear = [&](int64_t task, int) {
      const int64_t sample = samples.begin + task;
      if (sample * in_sample >= tiles.begin) std::fill_n(data_[kX] + sample * size, size, T{0});
    };
    context_.pool.run(samples.size(), std::cref(clear));
    const auto add = [&](int64_t task, int) {
      const int64_t first = (samples.begin + task / parts) * in_sample;
      const Range own = part_of(vectors, parts, task % parts);
      const Range channels = {own.begin * kLanes, std::min(own.end * kLanes, c_.channels())};
      for (int64_t tile = std::max(first, tiles.begin);
           tile < std::min(first + in_sample, tiles.end); ++tile)
        map_patch<T, kX, true>(patch_of(kX, tile, tile - tiles.begin), channels);
    };
    context_.pool.run(samples.size() * parts, std::cref(add));
  }

  Convolution c_;
  WinogradSizes sizes_;
  CpuContext& context_;
  std::array<T*, 3> data_{};
  T* workspace_ = nullptr;
};

}  // namespace

std::shared_ptr<Kernel> make_cpu_winograd(const Call& call, CpuContext& context) {
  return make_float_kernel<Winograd>(call, context);
}

}  // namespace shardwright::internal
