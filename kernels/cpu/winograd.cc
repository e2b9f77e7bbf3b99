// A 3 x 3 convolution by Winograd's minimal filtering, with a quarter of the multiplications. A
// 6 x 6 patch of x, a filter and a 4 x 4 tile of y each have a linear map to 36 values. There, any
// two of them give the third by 36 matmuls, and the transpose of its map leads back.
#include "kernels/cpu/winograd.h"

#include <span>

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

// One channel's patches, and their values as [kValues, pitch]. `places` has, for each kLanes
// patches and each element of one, where it is in `data`, or -1.
template <typename T>
struct Row {
  T* data;
  std::span<const int64_t> places;
  T* values;
  int64_t pitch;
};

template <typename T, Convolution::Part kPart, bool kBack>
SHARDWRIGHT_FOR_EACH_CPU void map_row(Row<T> row) {
  constexpr int kOwn = kSides[kPart];
  constexpr int kElements = kOwn * kOwn * kLanes;
  std::array<Lanes<T>, kValues> patch;
  std::array<Lanes<T>, kValues> half;
  T* elements = reinterpret_cast<T*>(patch.data());
  T outside = 0;
  for (size_t first = 0; first < row.places.size(); first += kElements, row.values += kLanes) {
    const auto element = [&](int i) -> T& {
      const int64_t place = row.places[first + i];
      return place < 0 ? outside : row.data[place];
    };
    const auto value = [&](int i) -> Lanes<T>& {
      return *reinterpret_cast<Lanes<T>*>(row.values + i * row.pitch);
    };
    if constexpr (kBack) {
      for (int i = 0; i < kValues; ++i) patch[i] = value(i);
    } else {
      for (int i = 0; i < kElements; ++i) elements[i] = element(i);
    }
    map_columns<T, kPart, kBack, kBack ? kSide : kOwn>(patch.data(), half.data());
    map_columns<T, kPart, kBack, kBack ? kOwn : kSide>(half.data(), patch.data());
    if constexpr (kBack) {
      for (int i = 0; i < kElements; ++i) element(i) = (kPart == kX ? element(i) : 0) + elements[i];
    } else {
      for (int i = 0; i < kValues; ++i) value(i) = patch[i];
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
    if (c_.wanted == kX) std::fill_n(data_[kX], element_count(c_.shapes[kX]), T{0});
    if (c_.wanted != kW) map<kW, false>({0, c_.channels()});
    for (int64_t chunk = 0; chunk < sizes_.chunks; ++chunk) {
      const Range tiles = part_of(sizes_.tiles, sizes_.chunks, chunk);
      if (c_.wanted != kX) map<kX, false>(tiles);
      if (c_.wanted != kY) map<kY, false>(tiles);
      context_.pool.run(kValues, [&](int64_t value, int) { multiply_at(value, tiles); });
      if (c_.wanted == kX) map<kX, true>(tiles);
      if (c_.wanted == kY) map<kY, true>(tiles);
    }
    if (c_.wanted == kW) map<kW, true>({0, c_.channels()});
  }

 private:
  Matrix<T> matrix(Convolution::Part part, int64_t value) const {
    const WinogradSizes::Values& own = sizes_.values[part];
    return {workspace_ + own.offset + value * own.pitch, own.row_stride};
  }

  void multiply_at(int64_t value, Range tiles) const {
    const Matrix<T> x = matrix(kX, value);
    const Matrix<T> w = matrix(kW, value);
    const Matrix<T> y = matrix(kY, value);
    const int64_t n = tiles.size();
    if (c_.wanted == kY) multiply<T>({c_.outputs(), n, c_.channels()}, w, x, y, false);
    if (c_.wanted == kX) multiply<T>({c_.channels(), n, c_.outputs()}, w.transposed(), y, x, false);
    if (c_.wanted == kW)
      multiply<T>({c_.outputs(), c_.channels(), n}, y, x.transposed(), w, tiles.begin > 0);
  }

  // Patches are tiles or, of the weights, channels. All channels or outputs share their places.
  std::vector<int64_t> places_of(Convolution::Part part, Range patches) const {
    const Shape& shape = c_.shapes[part];
    const int64_t side = kSides[part];
    const int64_t pixels = shape[2] * shape[3];
    std::vector<int64_t> places(divide_up(patches.size(), kLanes) * side * side * kLanes, -1);
    for (int64_t i = 0; i < patches.size(); ++i) {
      const int64_t patch = patches.begin + i;
      int64_t start = patch * pixels;
      std::array<int64_t, 2> corner{};
      if (part != kW) {
        start = patch / sizes_.across / sizes_.down * shape[1] * pixels;
        corner = {patch / sizes_.across % sizes_.down, patch % sizes_.across};
        for (size_t d = 0; d < corner.size(); ++d)
          corner[d] = corner[d] * kSides[kY] - (part == kX ? c_.padding[d] : 0);
      }
      for (int64_t element = 0; element < side * side; ++element) {
        const int64_t row = corner[0] + element / side;
        const int64_t column = corner[1] + element % side;
        if (row < 0 || row >= shape[2] || column < 0 || column >= shape[3]) continue;
        places[(i / kLanes * side * side + element) * kLanes + i % kLanes] =
            start + row * shape[3] + column;
      }
    }
    return places;
  }

  template <Convolution::Part kPart, bool kBack>
  void map(Range patches) const {
    const std::vector<int64_t> places = places_of(kPart, patches);
    const int64_t rows = kPart == kX ? c_.channels() : c_.outputs();
    const int64_t step = element_count(c_.spatial(kPart)) * (kPart == kW ? c_.channels() : 1);
    const int64_t tasks = std::min<int64_t>(rows, int64_t{4} * context_.pool.threads());
    context_.pool.run(tasks, [&](int64_t task, int) {
      const Range own = part_of(rows, tasks, task);
      for (int64_t i = own.begin; i < own.end; ++i) {
        map_row<T, kPart, kBack>(
            {data_[kPart] + i * step, places, matrix(kPart, 0).row(i), sizes_.values[kPart].pitch});
      }
    });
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
