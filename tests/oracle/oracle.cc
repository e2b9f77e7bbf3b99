#include "tests/oracle/oracle.h"

#include <fmt/format.h>

#include <cmath>

#include "core/io/safetensors.h"
#include "kernels/devices.h"
#include "tests/files.h"

namespace shardwright::internal {

Arrays stored_results(const std::string& name) {
  const std::filesystem::path path = test_data("oracle/" + name + ".safetensors");
  const SafetensorsFile file(MappedFile(path), path);
  Arrays arrays;
  for (const auto& [key, entry] : file.entries()) {
    Array& array = arrays[key] = Array(entry.type.dtype, entry.type.shape);
    entry.bytes.copy(reinterpret_cast<char*>(array.bytes().data()), entry.bytes.size());
  }
  return arrays;
}

Array pattern(const std::string& name, const Shape& shape) {
  uint64_t seed = 0;
  for (unsigned char byte : name) seed = seed * 131 + byte;
  Array array(DType::kFloat64, shape);
  const int64_t size = array.size();
  for (int64_t i = 0; i < size; ++i) {
    uint64_t bits = i * 0x9E3779B97F4A7C15 + seed;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    array.set(i, static_cast<double>(bits >> 48) / 32768 - 1);
  }
  return array;
}

double largest_magnitude(const Array& array) {
  double largest = 0;
  for (double value : array.values()) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

::testing::AssertionResult is_near(const Array& actual, const Array& expected, double limit) {
  if (actual.shape() != expected.shape()) {
    return ::testing::AssertionFailure() << "the shape is " << to_string(actual.shape())
                                         << ", and PyTorch's " << to_string(expected.shape());
  }
  for (int64_t i = 0; i < expected.size(); ++i) {
    const double ours = actual.get(i);
    const double theirs = expected.get(i);
    if (ours == theirs || std::abs(ours - theirs) <= limit) continue;
    if (std::isnan(ours) && std::isnan(theirs)) continue;
    return ::testing::AssertionFailure()
           << fmt::format("element {} is {}, and PyTorch's {}; they may differ by {:.2g}", i, ours,
                          theirs, limit);
  }
  return ::testing::AssertionSuccess();
}

std::string Backend::name() const {
  return (compiled ? "compiled_" : "reference_") + to_string(dtype) +
         (fused_attention ? "" : "_unfused");
}

LocalJob Backend::job(const std::vector<Tensor>& outputs, PlanOptions options) const {
  options.precision = dtype == DType::kFloat64 ? Precision::kFp64 : Precision::kFp32;
  options.fused_attention = fused_attention;
  return LocalJob(plan(outputs, options), [use_cpu = compiled] {
    return use_cpu ? make_cpu_device(2) : make_reference_device();
  });
}

}  // namespace shardwright::internal
