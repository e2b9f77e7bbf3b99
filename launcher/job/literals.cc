#include "launcher/job/literals.h"

#include <fmt/format.h>

#include "core/base/boxes.h"
#include "core/op/op.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"

namespace shardwright::internal {
namespace {

bool names_a_literal(const Ir& graph, const std::string& name) {
  const auto source = graph.sources.find(name);
  return source != graph.sources.end() && graph.producer(source->second).attrs.contains("literal");
}

void require_same_literal(const Ir& graph, const std::string& name, const Array& value) {
  const Array& imported = *graph.arrays.at(name);
  if (value.cast(imported.dtype()) == imported) return;
  throw ValueError(fmt::format(
      "\"{}\" stands for a number in the model's code, which the plan may have built in, so it "
      "cannot take another value. To make it a weight, name it in the importer's `trainable`.",
      name));
}

}  // namespace

void require_same_literals(const Ir& graph, const Arrays& values) {
  for (const auto& [name, value] : values) {
    if (names_a_literal(graph, name)) require_same_literal(graph, name, value);
  }
}

void require_same_literals(const Ir& graph, const std::filesystem::path& folder) {
  std::optional<Checkpoint> opened;
  for (const auto& [name, source] : graph.sources) {
    if (!names_a_literal(graph, name)) continue;
    if (!opened) opened.emplace(likely_checkpoint(folder));
    const auto stored = opened->tensors().find(name);
    if (stored != opened->tensors().end())
      require_same_literal(graph, name, opened->read(name, whole_box(stored->second.shape)));
  }
}

}  // namespace shardwright::internal
