#include "launcher/cli/graph_job.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/graph_file.h"
#include "core/op/op.h"
#include "runtime/data/data_source.h"

namespace shardwright::internal {
namespace {

Tensor loss_of(const Graph& graph, const JobFlags& flags) {
  if (!flags.loss.empty()) return graph.tensor(flags.loss);
  for (const Tensor& output : graph.outputs()) {
    if (output.ndim() == 0 && is_float(output.dtype())) return output;
  }
  throw ValueError(fmt::format(
      "no output of \"{}\" is one float, to be the loss. Save the graph with its loss, or name a "
      "tensor with --loss.",
      flags.model));
}

void read_sizes(const JobFlags& flags, ModelJob& job) {
  std::tie(job.batch, job.seq) = batch_and_seq(*TensorAccess::ir(std::get<Tensor>(job.model)));
  // A size that came from a checkpoint is compared with the graph's only on a resume.
  const auto require = [&](std::string_view flag, int64_t given, int64_t own) {
    if (given == 0 || given == own || (!flags.given.contains(flag) && flags.plan.empty())) return;
    throw ValueError(fmt::format("{} is {}, but a graph's shapes are fixed, and this one has {}",
                                 flag, given, own));
  };
  require("--global-batch", flags.global_batch, job.batch);
  require("--seq", flags.seq, job.seq);
}

data::Dataset dataset_of(const Graph& graph, const JobFlags& flags) {
  data::ArrayFiles arrays{.seed = flags.seed};
  data::Tokens tokens{.seed = flags.seed, .too_long = flags.too_long, .dtype = flags.token_dtype};
  const std::vector<Tensor> inputs = graph.inputs();
  const bool has_tokens = std::any_of(inputs.begin(), inputs.end(),
                                      [](const Tensor& input) { return input.name() == "tokens"; });
  for (const std::string& entry : flags.data) {
    const auto input = std::find_if(inputs.begin(), inputs.end(), [&](const Tensor& one) {
      return entry.starts_with(one.name() + "=");
    });
    if (input != inputs.end()) {
      if (!arrays.files.emplace(input->name(), entry.substr(input->name().size() + 1)).second) {
        throw ValueError(fmt::format(
            "--data gives the input \"{}\" twice, and an input takes one file. Join the arrays",
            input->name()));
      }
    } else if (has_tokens) {
      tokens.paths.emplace_back(entry);
    } else if (inputs.size() == 1 && flags.data.size() == 1) {
      arrays.files[inputs[0].name()] = entry;
    } else {
      std::string wanted;
      for (const Tensor& one : inputs) wanted += fmt::format(" {}=FILE.npy", one.name());
      throw ValueError(
          fmt::format("--data \"{}\" names no input of the graph. Write --data{}", entry, wanted));
    }
  }
  if (tokens.paths.empty()) return arrays;
  if (!arrays.files.empty()) throw ValueError("--data takes token files or NAME=FILE, not both");
  return tokens;
}

}  // namespace

ModelJob graph_job(const JobFlags& flags) {
  const Graph graph = load(flags.model);
  ModelJob job{.model = loss_of(graph, flags)};
  read_sizes(flags, job);
  job.data = dataset_of(graph, flags);
  return job;
}

}  // namespace shardwright::internal
