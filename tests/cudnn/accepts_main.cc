// cudnn_accepts GRAPH DEVICES semi_auto|auto MICRO_BATCHES PRECISION...
//
// Plans a training step of a saved graph for H100s, in each precision, as it is and deterministic.
// Prints how many distinct calls go to cuDNN, and fails with those that it refuses.
#include <fmt/format.h>

#include "core/graph/graph_file.h"
#include "tests/cudnn/acceptance.h"

int main(int argc, char** argv) try {
  using namespace shardwright;
  const std::vector<std::string> words(argv, argv + argc);
  const std::map<std::string, Precision> precisions = {{"bf16-mixed", Precision::kBf16Mixed},
                                                       {"fp32", Precision::kFp32},
                                                       {"fp64", Precision::kFp64}};
  const Graph graph = load(words.at(1));
  std::vector<internal::Call> calls;
  for (size_t i = 5; i < words.size(); ++i) {
    for (const bool deterministic : {false, true}) {
      const PlanOptions options{.optimizer = optim::SGD{},
                                .devices = std::stoi(words[2]),
                                .num_micro_batches = std::stoi(words[4]),
                                .mode = words[3] == "auto" ? Mode::kAuto : Mode::kSemiAuto,
                                .device = DeviceKind::kCuda,
                                .precision = precisions.at(words[i]),
                                .deterministic = deterministic};
      internal::add_cudnn_calls(plan(graph.outputs().at(0), options), calls);
    }
  }
  const std::vector<std::string> refusals = internal::refusals_of(calls);
  for (const std::string& refusal : refusals) fmt::print(stderr, "{}\n", refusal);
  fmt::print("{}\n", calls.size());
  return refusals.empty() ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
