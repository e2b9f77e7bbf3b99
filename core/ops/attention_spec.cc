#include "core/ops/attention_spec.h"

namespace shardwright::internal {
namespace {

// The area of the part of a rectangle, `queries` high and `keys` wide, where key < query + shift.
double area_left_of_diagonal(double shift, double queries, double keys) {
  const auto integral = [&](double x) {
    const double within = std::clamp(x, 0.0, keys);
    return within * within / 2 + std::max(x - keys, 0.0) * keys;
  };
  return integral(shift + queries) - integral(shift);
}

}  // namespace

Attrs AttentionSpec::attrs() const {
  // Defaults are left out, so that a printed plan shows only what a node uses.
  Attrs defaults;
  const AttentionSpec plain;
  visit_fields(plain, [&](const char* name, auto field) { defaults[name] = field; });
  Attrs all = {{"scale", scale}, {"causal", causal}};
  visit_fields(*this, [&](const char* name, auto field) {
    if (defaults.at(name) != Attr(field)) all[name] = field;
  });
  return all;
}

double AttentionSpec::band_share(int64_t queries, int64_t keys) const {
  if (!has_band() || queries == 0 || keys == 0) return 1;
  const auto height = static_cast<double>(queries);
  const auto width = static_cast<double>(keys);
  const auto left_of = [&](int64_t distance) {
    return area_left_of_diagonal(static_cast<double>(diagonal(0) + distance), height, width);
  };
  const double before_end =
      causal || window_right >= 0 ? left_of(causal ? 0 : window_right) : height * width;
  return (before_end - (window_left < 0 ? 0 : left_of(-window_left - 1))) / (height * width);
}

}  // namespace shardwright::internal
