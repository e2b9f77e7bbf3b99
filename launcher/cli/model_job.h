// From flags to a plan.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "launcher/cli/commands.h"
#include "models/hf/source.h"
#include "parallel/plan/plan_data.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/dataset.h"

namespace shardwright::internal {

// A job with every default filled in.
struct ModelJob {
  std::variant<models::Config, Tensor> model;  // A preset, or the loss of a graph from a file.
  int64_t batch = 0;                           // Samples in a step.
  int64_t seq = 1;                             // Tokens in each; 1 for what has no tokens.
  PlanOptions options;  // Planning settles the choices that its `parallel` makes.
  data::Dataset data;
  uint64_t seed = 0;
  int64_t steps = 0;
  std::string name;  // Of the model.
  std::string loss;  // Of a graph, if it was named.
  std::string saved_plan;
  std::optional<hf::Source> source;  // Of a model that is no preset and no graph.
  std::optional<Lora> lora;
  int64_t gpu_memory = 0;  // --memory, if the devices are GPUs.
  // Whether a plan's optimizer gets the groups that leave these out of weight decay.
  bool spares_gains_and_biases = false;
  std::string why_this_rate;  // Empty if --lr gave it.
};

// Whether a list of degrees says how many devices there are.
bool fixes_device_count(const std::string& parallel);

// The items of a --parallel text, in lower case. A word such as "auto" has no value.
std::map<std::string, std::string> items_of(const std::string& parallel);

// A --parallel text for the plan's degrees, or "auto" if only its marks describe it.
std::string parallel_flag_of(const Plan& plan);

// --data and --val-data.
std::vector<std::string> all_data(const JobFlags& flags);

// Flags that make no job are a ValueError. It is quick: it reads no data, and plans nothing.
ModelJob resolve(JobFlags flags, int64_t default_steps);

// The same job with the --devices and --parallel of `flags`, and no saved plan. It reads no file.
ModelJob with_layout(ModelJob job, const JobFlags& flags);

// Builds the model, or takes the graph with its own marks, and plans it. A search's plan
// may be its nearest miss.
Plan plan_job(const ModelJob& job);

// What a checkpoint records of the job, before its first step.
RunState initial_state(const ModelJob& job, const Plan& plan);

// "gpt2-mini on 4 cpu devices in fp32, 8 x 256 tokens a step: dp=2,tp=2,pp=1,..."
std::string describe(const ModelJob& job, const Plan& plan);

const PlanData& data_of(const Plan& plan);

// For each rank. In a large job, one rank stands for all that share its program.
std::vector<RankCost> costs_of(const Plan& plan);

struct Fit {
  bool fits = false;
  std::string reason;  // What is needed, and what there is.
};

// What a worker needs beside its arena: for its process and libraries, and on a GPU for the plan's
// CUDA graphs and NCCL's buffers.
int64_t reserve_of(const Plan& plan);

// Whether the arenas and reserves of CPU ranks together fit this host.
Fit judge_fit_on_this_host(const std::vector<RankCost>& costs);
// Whether each rank's fit --memory, or else a device of the cluster, or else the plan's GPU or this
// host; and what a search has to say of a miss.
Fit judge_fit(const Plan& plan, const std::vector<RankCost>& costs, const JobFlags& flags);

}  // namespace shardwright::internal
