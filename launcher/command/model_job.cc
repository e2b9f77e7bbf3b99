#include "launcher/command/model_job.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "kernels/devices.h"
#include "launcher/command/graph_job.h"
#include "launcher/command/units.h"
#include "launcher/host.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

// What a worker holds beside its arena: code, libraries' buffers, and on a GPU the context.
constexpr int64_t kCpuReserve = int64_t{128} << 20;
constexpr int64_t kCudaReserve = int64_t{2} << 30;
constexpr int64_t kDefaultGpuMemory = 80'000'000'000;

lr::Schedule schedule_of(const JobFlags& flags, int64_t steps) {
  if (flags.decay == lr::Schedule::Decay::kNone) return lr::constant(flags.lr, flags.warmup_steps);
  if (flags.warmup_steps >= steps) {
    throw ValueError(
        fmt::format("--warmup-steps {} leaves none of the {} steps for the learning rate's decay",
                    flags.warmup_steps, steps));
  }
  const auto make = flags.decay == lr::Schedule::Decay::kLinear ? lr::linear : lr::cosine;
  return make(flags.lr, steps, flags.warmup_steps, /*floor=*/0);
}

Attrs attrs_of(const models::Config& config) {
  return {{"family", std::string(config.family == models::Family::kGpt2 ? "gpt2" : "llama")},
          {"layers", config.layers},
          {"width", config.width},
          {"heads", config.heads},
          {"kv_heads", config.kv_heads},
          {"ffn", config.ffn},
          {"vocab", config.vocab},
          {"tied_head", config.tied_head},
          {"seq", config.seq},
          {"rope_theta", config.rope_theta},
          {"norm_eps", config.norm_eps}};
}

Attrs settings_of(const ModelJob& job) {
  static constexpr std::array kDecayNames = {"constant", "linear", "cosine"};
  const auto& adamw = std::get<optim::AdamW>(job.options.optimizer.value());
  return {{"optimizer", std::string("adamw")},
          {"lr", adamw.lr.peak},
          {"lr_schedule", std::string(kDecayNames[static_cast<int>(adamw.lr.decay)])},
          {"warmup_steps", adamw.lr.warmup_steps},
          {"steps", job.steps},
          {"beta1", adamw.betas[0]},
          {"beta2", adamw.betas[1]},
          {"eps", adamw.eps},
          {"weight_decay", adamw.weight_decay},
          {"clip_norm", job.options.clip_norm},
          {"precision", to_string(job.options.precision)},
          {"global_batch", job.batch}};
}

bool is_graph_file(const std::string& model) {
  const std::vector<std::string> presets = models::preset_names();
  std::error_code ignored;
  return std::find(presets.begin(), presets.end(), model) == presets.end() &&
         (std::filesystem::exists(model, ignored) ||
          model.find_first_of("/.") != std::string::npos);
}

ModelJob preset_job(const JobFlags& flags) {
  models::Config config = models::preset(flags.model);
  if (!flags.loss.empty()) throw ValueError("--loss is for a graph's file; a preset has its own");
  if (flags.seq > 0) config.seq = flags.seq;
  if (flags.global_batch > 0) config.batch = flags.global_batch;
  return {.model = config,
          .batch = config.batch,
          .seq = config.seq,
          .parallel = models::parse_parallel(flags.parallel, flags.devices, config.batch),
          .data = data::Tokens{{flags.data.begin(), flags.data.end()}, flags.seed}};
}

}  // namespace

ModelJob resolve(const JobFlags& flags, int64_t default_steps) {
  ModelJob job = is_graph_file(flags.model) ? graph_job(flags) : preset_job(flags);
  job.seed = flags.seed;
  job.steps = flags.steps > 0 ? flags.steps : default_steps;
  const bool cuda = flags.device ? flags.device == DeviceKind::kCuda : cuda_device_count() > 0;
  job.options = {
      .optimizer = optim::AdamW{.lr = schedule_of(flags, job.steps),
                                .betas = {0.9, 0.95},
                                .weight_decay = flags.weight_decay},
      .clip_norm = flags.clip_norm,
      .devices = job.parallel.dp * job.parallel.tp * job.parallel.pp,
      .num_micro_batches = job.parallel.num_micro_batches,
      .mode = job.parallel.automatic ? Mode::kAuto : Mode::kSemiAuto,
      .pipeline_schedule = flags.pipeline_schedule,
      .device = cuda ? DeviceKind::kCuda : DeviceKind::kCpu,
      .precision = flags.precision.value_or(cuda ? Precision::kBf16Mixed : Precision::kFp32),
      .fused_attention = flags.fused_attention,
      .deterministic = flags.deterministic,
      .zero = job.parallel.zero,
      .zero_group = job.parallel.zero_group};
  return job;
}

Plan plan_job(const ModelJob& job) {
  if (const auto* loss = std::get_if<Tensor>(&job.model)) return plan(*loss, job.options);
  const models::LanguageModel model = models::build(std::get<models::Config>(job.model), job.seed);
  models::mark(model, job.parallel);
  return plan(model.loss, job.options);
}

RunState initial_state(const ModelJob& job, uint64_t data_hash) {
  const auto* config = std::get_if<models::Config>(&job.model);
  return {.seed = job.seed,
          .model = config != nullptr ? attrs_of(*config) : Attrs{{"family", std::string("graph")}},
          .settings = settings_of(job),
          .data_hash = data_hash};
}

std::string describe(const std::string& model, const ModelJob& job) {
  const auto* loss = std::get_if<Tensor>(&job.model);
  const std::string batch = loss != nullptr && job.seq == 1
                                ? fmt::format("{} samples", job.batch)
                                : fmt::format("{} x {} tokens", job.batch, job.seq);
  return fmt::format("{}{} on {} {} device{} in {}, {} a step: {}", model,
                     loss == nullptr ? "" : fmt::format(" (the loss is \"{}\")", loss->name()),
                     job.options.devices, to_string(job.options.device),
                     job.options.devices == 1 ? "" : "s", to_string(job.options.precision), batch,
                     parallel_text(job));
}

std::string parallel_text(const ModelJob& job) {
  if (std::holds_alternative<models::Config>(job.model)) return models::to_string(job.parallel);
  return fmt::format("marks,num_micro_batches={}{}", job.parallel.num_micro_batches,
                     job.parallel.zero > 0 ? fmt::format(",zero={}", job.parallel.zero) : "");
}

const PlanData& data_of(const Plan& plan) { return *PlanAccess::get(plan).data; }

std::vector<RankCost> costs_of(const Plan& plan) {
  std::vector<RankCost> costs(plan.devices());
  for (int rank = 0; rank < plan.devices(); ++rank) costs[rank] = cost_of(data_of(plan), rank);
  return costs;
}

Fit judge_fit(const std::vector<RankCost>& costs, DeviceKind device, int64_t memory) {
  const int64_t reserve = device == DeviceKind::kCuda ? kCudaReserve : kCpuReserve;
  double total = 0;
  double fullest = 0;
  for (const RankCost& cost : costs) {
    const auto bytes = static_cast<double>(cost.arena_bytes + reserve);
    total += bytes;
    fullest = std::max(fullest, bytes);
  }
  const bool shared = memory == 0 && device == DeviceKind::kCpu;
  const double needed = shared ? total : fullest;
  const auto there = static_cast<double>(shared       ? usable_memory()
                                         : memory > 0 ? memory
                                                      : kDefaultGpuMemory);
  return {needed <= there, fmt::format("{} {}, with a reserve of {} a worker, and {} {}",
                                       shared ? "the job needs" : "the fullest rank needs",
                                       show_bytes(needed), show_bytes(static_cast<double>(reserve)),
                                       shared       ? "this host has"
                                       : memory > 0 ? "--memory is"
                                                    : "without --memory a GPU is taken to have",
                                       show_bytes(there))};
}

}  // namespace shardwright::internal
