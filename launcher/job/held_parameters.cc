#include "launcher/job/held_parameters.h"

#include <fmt/format.h>

#include "core/base/boxes.h"
#include "core/base/promotion.h"
#include "core/passes/parameter_types.h"
#include "launcher/os/process.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {
namespace {

ParameterTypes narrowed_parameters(const Planned& planned) {
  ParameterTypes types = held_parameter_types(*planned.graph, planned.options.precision);
  std::erase_if(types, [](const auto& entry) { return !is_half(entry.second); });
  return types;
}

// Mixed precision rounds these parameters to bfloat16 wherever it reads them.
ParameterTypes parameters_read_in_full(const Planned& planned) {
  ParameterTypes types = narrowed_parameters(planned);
  if (planned.options.precision == Precision::kBf16Mixed)
    std::erase_if(types, [](const auto& entry) { return entry.second == DType::kBFloat16; });
  return types;
}

bool warns_of_rounding(const std::string& name, const Array& value, DType held) {
  if (value.dtype() == held || value.cast(held).cast(value.dtype()) == value) return false;
  warn(fmt::format(
      "frozen weights such as \"{0}\" are held in {1}, as their model's files store them, so their "
      "new values are rounded to {1}. To keep every bit, export those values as a model in "
      "float32, and begin from that.",
      name, to_string(held)));
  return true;
}

}  // namespace

Arrays widened_as_declared(const Planned& planned, Arrays values) {
  const Ir& graph = *planned.graph;
  for (auto& [name, value] : values) {
    const auto source = graph.sources.find(name);
    if (source != graph.sources.end() && is_half(value.dtype()) &&
        graph.type(source->second).dtype == DType::kFloat32)
      value = value.cast(DType::kFloat32);
  }
  return values;
}

void warn_of_rounding(const Planned& planned, const Arrays& values) {
  for (const auto& [name, held] : parameters_read_in_full(planned)) {
    const auto value = values.find(name);
    if (value != values.end() && warns_of_rounding(name, value->second, held)) return;
  }
}

void warn_of_rounding(const Planned& planned, const std::filesystem::path& checkpoint) {
  const ParameterTypes types = parameters_read_in_full(planned);
  if (types.empty()) return;
  Checkpoint opened(checkpoint);
  for (const auto& [name, held] : types) {
    const auto stored = opened.tensors().find(name);
    if (stored == opened.tensors().end() || stored->second.dtype == held) continue;
    if (warns_of_rounding(name, opened.read(name, whole_box(stored->second.shape)), held)) return;
  }
}

}  // namespace shardwright::internal
