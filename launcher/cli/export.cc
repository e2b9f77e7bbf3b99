// `export`: a checkpoint as a Hugging Face folder.
#include "models/hf/export.h"

#include <fmt/format.h>

#include <iostream>

#include "core/graph/ir.h"
#include "launcher/cli/model_job.h"
#include "launcher/os/process.h"
#include "runtime/checkpoint/folder.h"

namespace shardwright::internal {
namespace {

// A preset's checkpoint may have only its sizes.
std::string record_in(const Attrs& model) {
  if (model.contains(kProvenance)) return attr<std::string>(model, kProvenance);
  if (!model.contains("layers") || model.contains("experts")) return "";
  const auto size = [&](const char* name) { return attr<int64_t>(model, name); };
  return hf::record_of({.family = attr<std::string>(model, "family") == "gpt2"
                                      ? models::Family::kGpt2
                                      : models::Family::kLlama,
                        .layers = size("layers"),
                        .width = size("width"),
                        .heads = size("heads"),
                        .kv_heads = size("kv_heads"),
                        .ffn = size("ffn"),
                        .vocab = size("vocab"),
                        .tied_head = attr<bool>(model, "tied_head"),
                        .seq = size("seq"),
                        .rope_theta = attr<double>(model, "rope_theta"),
                        .norm_eps = attr<double>(model, "norm_eps")});
}

}  // namespace

int export_command(const ExportFlags& flags) {
  Checkpoint checkpoint(find_checkpoint(flags.from, warn));
  std::vector<std::string> parameters;
  for (const auto& [name, type] : checkpoint.tensors()) {
    if (is_free_name(name)) parameters.push_back(name);
  }
  const auto read = [&](const std::string& name) {
    return checkpoint.read(name, whole_box(checkpoint.tensors().at(name).shape));
  };
  const std::string warning = hf::export_model(record_in(checkpoint.state().model), parameters,
                                               read, flags.to, flags.options);
  if (!warning.empty()) warn(warning);
  std::cout << fmt::format("Exported step {} to {}\n", checkpoint.state().step, flags.to.string());
  return kExitDone;
}

}  // namespace shardwright::internal
