#include "launcher/cli/model_job.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "core/base/error.h"
#include "core/base/units.h"
#include "core/graph/parallel.h"
#include "core/io/files.h"
#include "core/op/op.h"
#include "kernels/devices.h"
#include "kernels/host_gpus.h"
#include "launcher/cli/graph_job.h"
#include "launcher/cli/optimizer_flags.h"
#include "launcher/cli/python.h"
#include "launcher/job/settings.h"
#include "launcher/job/tokenizer_check.h"
#include "launcher/os/host.h"
#include "models/hf/record.h"
#include "models/weight_decay.h"
#include "parallel/cost/overhead.h"
#include "parallel/explain/degrees.h"
#include "parallel/plan/saved_plan.h"
#include "parallel/planned.h"
#include "parallel/recipes/recipe.h"
#include "parallel/search/search.h"
#include "runtime/data/data.h"

namespace shardwright::internal {
namespace {

Attrs attrs_of(const models::Config& config) {
  Attrs attrs = {{"family", std::string(config.family == models::Family::kGpt2 ? "gpt2" : "llama")},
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
  if (config.experts > 0) attrs.insert({{"experts", config.experts}, {"top_k", config.top_k}});
  if (config.rope_factor != 1) attrs["rope_factor"] = config.rope_factor;
  if (config.rope_slowed_period != 0)
    attrs["rope_periods"] = std::vector{config.rope_kept_period, config.rope_slowed_period};
  if (!config.windows.empty()) attrs["windows"] = config.windows;
  return attrs;
}

bool is_preset(const std::string& model) {
  const std::vector<std::string> presets = models::preset_names();
  return std::ranges::find(presets, model) != presets.end();
}

// A run keeps the commit that it began with, wherever its branch has moved to since.
hf::Source source_on_hub(const JobFlags& flags) {
  const hf::ModelOrigin before = hf::origin_in(flags.stored_record);
  const bool continues = before.name == flags.model;
  const bool keeps_commit =
      continues && (flags.revision.empty() || flags.revision == before.revision);
  // Only the tokenizer can say whether the data adds tokens, and so how large the tables are.
  const HubFiles wanted = !flags.only_planned  ? HubFiles::kAll
                          : flags.data.empty() ? HubFiles::kConfig
                                               : HubFiles::kTokenizer;
  const std::filesystem::path folder =
      keeps_commit && is_there(before.folder / "config.json")
          ? before.folder
          : fetch_from_hub(flags.model, keeps_commit ? before.commit : flags.revision, wanted);
  if (continues && folder.filename() != before.commit) {
    throw ValueError(
        fmt::format("--revision \"{}\" is the commit {}, but the checkpoint's weights came from "
                    "{}. Leave it out",
                    flags.revision, folder.filename().string(), before.commit));
  }
  hf::Source source = hf::open_source(folder, flags.only_planned, flags.stored_record);
  source.name = flags.model;
  source.revision = keeps_commit ? before.revision : flags.revision;
  return source;
}

std::optional<hf::Source> source_of(const JobFlags& flags) {
  const std::filesystem::path path = flags.model;
  std::error_code ignored;
  const bool is_local = strcasecmp(path.extension().c_str(), ".json") == 0 ||
                        std::filesystem::is_directory(path, ignored);
  const bool is_on_hub = !is_local && is_hub_name(flags.model);
  if (!flags.revision.empty() && !is_on_hub) {
    throw ValueError(
        fmt::format("--revision is for a model on the hub, which \"{}\" is not", flags.model));
  }
  if (is_preset(flags.model) || (!is_local && !is_on_hub)) return std::nullopt;
  hf::Source source = is_local ? hf::open_source(path, flags.only_planned, flags.stored_record)
                               : source_on_hub(flags);
  // A checkpoint's tables have their size already.
  if (flags.stored_record.empty()) add_tokens_of(all_data(flags), source);
  return source;
}

bool is_graph_file(const std::string& model) {
  return !is_preset(model) && (is_there(model) || model.find_first_of("/.") != std::string::npos);
}

ModelJob model_job(const JobFlags& flags) {
  std::optional<hf::Source> source = source_of(flags);
  if (!source && is_graph_file(flags.model)) {
    if (flags.dropout) throw ValueError("--dropout is for a preset or a Hugging Face model");
    return graph_job(flags);
  }
  models::Config config = source ? source->description.config : models::preset(flags.model);
  if (!flags.loss.empty()) throw ValueError("--loss is for a graph's file; a preset has its own");
  if (flags.seq > 0) config.seq = flags.seq;
  if (flags.global_batch > 0) config.batch = flags.global_batch;
  if (flags.dropout) hf::set_dropout(config, *flags.dropout);
  config.packed = has_documents(flags.data) || has_documents(flags.val_data);
  return {.model = config,
          .batch = config.batch,
          .seq = config.seq,
          .data = data::Tokens{{flags.data.begin(), flags.data.end()},
                               flags.seed,
                               flags.too_long,
                               flags.token_dtype},
          .source = std::move(source)};
}

// A saved plan gives the flags that were left out, and must agree with the others.
void take_saved(JobFlags& flags) {
  const auto [model, options] = read_choices(flags.plan, {});
  const auto require = [&](bool agrees, std::string_view flag) {
    if (!agrees)
      throw ValueError(
          fmt::format("{} is at odds with --plan \"{}\", which fixes it", flag, flags.plan));
  };
  require(flags.parallel == "auto", "--parallel");
  require(flags.devices == 0 || flags.devices == options.devices, "--devices");
  require(flags.device.value_or(options.device) == options.device, "--device");
  require(flags.precision.value_or(options.precision) == options.precision, "--precision");
  require(flags.pipeline_schedule.value_or(options.pipeline_schedule) == options.pipeline_schedule,
          "--pipeline-schedule");
  require(flags.fused_attention || !options.fused_attention, "--attention");
  require(!flags.deterministic || options.deterministic, "--deterministic");
  flags.devices = options.devices;
  flags.device = options.device;
  flags.precision = options.precision;
  if (flags.model.empty()) flags.model = model.model;
  if (flags.model.empty())
    throw ValueError("--model is required, as a program saved this plan for its own graph");
  if (flags.global_batch == 0) flags.global_batch = model.global_batch;
  if (flags.seq == 0) flags.seq = model.seq;
  if (flags.loss.empty()) flags.loss = model.loss;
}

// A cluster gives the kind of device, and their number unless the degrees ask for fewer.
void take_cluster(JobFlags& flags) {
  const Cluster cluster = find_cluster(flags.cluster);
  if (!flags.device) flags.device = cluster.device;
  if (flags.devices > 0) return;
  const bool is_fixed = fixes_device_count(flags.parallel);
  const int asked = is_fixed ? parse_parallel(flags.parallel, 0, INT32_MAX).devices() : 0;
  flags.devices = is_fixed && (asked < cluster.devices() || cluster.device == DeviceKind::kCpu)
                      ? asked
                      : cluster.devices();
}

// What --memory, or else this host, leaves for a CPU worker's arena. 0 leaves that to the cluster.
// What a GPU's memory leaves depends on the plan, so the search works it out.
int64_t arena_limit(const JobFlags& flags, const PlanOptions& options) {
  if (options.device == DeviceKind::kCuda) return 0;
  const bool is_here = flags.cluster.empty() && flags.on_this_host;
  const int64_t memory = flags.memory > 0 ? flags.memory
                         : is_here        ? memory_for_workers() / options.devices
                                          : 0;
  // The reserve is what most workers take, and some take a little more.
  constexpr int64_t kMargin = int64_t{5} << 20;
  return memory == 0 ? 0 : std::max<int64_t>(memory - reserve_bytes(options.device) - kMargin, 1);
}

bool names_a_degree(const std::string& parallel) {
  return std::regex_search(parallel, std::regex("[dtpce]p *=", std::regex::icase));
}

// Sets the options that --parallel, --devices and --pipeline-schedule decide. The choices that a
// list leaves open are searched if --memory or --cluster says what to search for.
void choose_layout(const JobFlags& flags, ModelJob& job) {
  PlanOptions& options = job.options;
  const Parallel parallel = parse_parallel(flags.parallel, flags.devices, job.batch);
  options.parallel = flags.parallel;
  options.devices = parallel.devices();
  options.devices_given = true;
  // A list that names no degree adds to the layout that a graph was saved with, and the search
  // obeys that layout as it obeys the graph's marks.
  const auto* loss = std::get_if<Tensor>(&job.model);
  if (loss != nullptr && !TensorAccess::ir(*loss)->parallel.empty() &&
      !names_a_degree(flags.parallel)) {
    const Ir& graph = *TensorAccess::ir(*loss);
    if (flags.devices == 0) options.devices = graph.devices;
    Degrees added = parallel.given;
    added.dp = added.tp = added.pp = added.cp = added.ep = std::nullopt;
    options.parallel =
        flags.parallel == "auto"
            ? ""
            : text_with_open_dp(parse_parallel(graph.parallel, options.devices, job.batch, added));
  }
  options.fixed = {.pipeline_schedule = flags.pipeline_schedule};
  const bool searches = parallel.automatic || flags.memory > 0 || !flags.cluster.empty();
  options.mode = searches ? Mode::kAuto : Mode::kSemiAuto;
  options.memory = searches ? arena_limit(flags, options) : 0;
}

// A checkpoint's group that matches nothing is dropped, so that the error is the one that helps:
// that the checkpoint is of another model.
void fit_groups(const ModelJob& job, const Ir& graph, std::vector<optim::Group>& groups) {
  if (job.spares_gains_and_biases) groups = groups_without_decay(graph);
  std::erase_if(groups, [&](const optim::Group& group) {
    return std::ranges::none_of(graph.sources, [&](const auto& source) {
      return source.first == group.params ||
             fnmatch(group.params.c_str(), source.first.c_str(), 0) == 0;
    });
  });
}

// A graph's file may hold any model, so degrees that a transformer's heads or layers would not
// allow can still suit it. The search then places them op by op.
Plan plan_graph_file(Planned request) {
  try {
    return plan_request(request);
  } catch (const ValueError& unsuited) {
    request.options.mode = Mode::kAuto;
    try {
      return plan_request(std::move(request));
    } catch (const Error&) {
      throw ValueError(unsuited.what());
    }
  }
}

Fit judge_fullest_rank(const Plan& plan, int64_t memory, std::string_view source) {
  const int64_t reserve = reserve_of(plan);
  const int64_t needed = plan.peak_bytes() + reserve;
  return {
      needed <= memory,
      fmt::format("the fullest rank needs {}, with a reserve of {} a worker, and {} {}",
                  show_bytes(static_cast<double>(needed)), show_bytes(static_cast<double>(reserve)),
                  source, show_bytes(static_cast<double>(memory)))};
}

}  // namespace

bool fixes_device_count(const std::string& parallel) {
  return names_a_degree(parallel) && parallel.find("-1") == std::string::npos &&
         strcasestr(parallel.c_str(), "auto") == nullptr;
}

std::map<std::string, std::string> items_of(const std::string& parallel) {
  std::string text = absl::AsciiStrToLower(parallel);
  std::erase_if(text, absl::ascii_isspace);
  std::map<std::string, std::string> items;
  for (const auto item : absl::StrSplit(text, ',', absl::SkipEmpty()))
    items.insert(std::pair<std::string, std::string>(absl::StrSplit(item, '=')));
  return items;
}

std::string parallel_flag_of(const Plan& plan) {
  return plan.parallel().starts_with("marks") ? "auto" : plan.parallel();
}

std::vector<std::string> all_data(const JobFlags& flags) {
  std::vector<std::string> paths = flags.data;
  paths.insert(paths.end(), flags.val_data.begin(), flags.val_data.end());
  return paths;
}

ModelJob resolve(JobFlags flags, int64_t default_steps) {
  if (!flags.plan.empty()) take_saved(flags);
  if (!flags.cluster.empty()) take_cluster(flags);
  ModelJob job = model_job(flags);
  job.name = flags.model;
  job.loss = flags.loss;
  job.saved_plan = flags.plan;
  if (flags.lora.rank > 0) {
    job.lora = flags.lora;
  } else if (flags.lora.alpha != 0 || flags.lora.dropout != 0 || !flags.lora.targets.empty()) {
    throw ValueError("--lora-alpha, --lora-dropout and --lora-targets need --lora-rank");
  }
  job.seed = flags.seed;
  job.steps = flags.steps > 0 ? flags.steps : default_steps;
  // Only the data can say how many steps an epoch has. Until then, there are enough to warm up.
  if (flags.epochs > 0 && flags.decay != lr::Schedule::Decay::kNone)
    job.steps += flags.warmup_steps;
  const DeviceChoice device = flags.device ? DeviceChoice(*flags.device) : choose_device();
  const bool cuda = device == DeviceKind::kCuda;
  job.options = {
      .clip_norm = flags.clip_norm,
      .device = device,
      .precision = flags.precision.value_or(cuda ? Precision::kBf16Mixed : Precision::kFp32),
      .fused_attention = flags.fused_attention,
      .deterministic = flags.deterministic,
      .cluster = flags.cluster,
      .expansions = flags.expansions};
  if (flags.cluster.empty() && !cuda && flags.on_this_host)
    job.options.cluster = fmt::format("cpu:1x{}", usable_cores());
  if (flags.cluster.empty() && cuda && flags.has_worker_here) job.options.gpu = local_gpu();
  if (cuda) job.gpu_memory = flags.memory;
  choose_layout(flags, job);
  cluster_of(job.options);
  choose_optimizer(flags, job);
  return job;
}

ModelJob with_layout(ModelJob job, const JobFlags& flags) {
  job.saved_plan.clear();
  choose_layout(flags, job);
  return job;
}

Plan plan_job(const ModelJob& job) {
  Planned request;
  if (const auto* loss = std::get_if<Tensor>(&job.model)) {
    request =
        request_for(job.lora ? add_lora({*loss}, *job.lora) : std::vector{*loss}, job.options);
  } else {
    const auto& config = std::get<models::Config>(job.model);
    models::LanguageModel model =
        job.source ? hf::build(*job.source, config, job.seed) : hf::build_preset(config, job.seed);
    if (job.lora) model = add_lora(model, *job.lora);
    request = request_for({model.loss}, job.options);
  }
  request.gpu_memory = job.gpu_memory;
  fit_groups(job, *request.graph, request.options.optimizer.value().groups);
  if (!job.saved_plan.empty()) return plan_as_saved(job.saved_plan, std::move(request));
  if (!std::holds_alternative<Tensor>(job.model) || request.options.mode == Mode::kAuto)
    return plan_request(std::move(request));
  return plan_graph_file(std::move(request));
}

RunState initial_state(const ModelJob& job, const Plan& plan) {
  RunState state = initial_state(plan);
  state.seed = job.seed;
  const auto* config = std::get_if<models::Config>(&job.model);
  state.model.merge(config != nullptr ? attrs_of(*config)
                                      : Attrs{{"family", std::string("graph")}});
  if (job.lora) state.model["lora_alpha"] = job.lora->alpha_or_default();
  return state;
}

std::string describe(const ModelJob& job, const Plan& plan) {
  const auto* loss = std::get_if<Tensor>(&job.model);
  const std::string batch = loss != nullptr && job.seq == 1
                                ? fmt::format("{} samples", job.batch)
                                : fmt::format("{} x {} tokens", job.batch, job.seq);
  return fmt::format("{}{} on {} {} device{} in {}, {} a step: {}", job.name,
                     loss == nullptr ? "" : fmt::format(" (the loss is \"{}\")", loss->name()),
                     plan.devices(), to_string(job.options.device), plan.devices() == 1 ? "" : "s",
                     to_string(job.options.precision), batch, layout_text_of(plan).degrees);
}

const PlanData& data_of(const Plan& plan) { return *PlanAccess::get(plan).data; }

std::vector<RankCost> costs_of(const Plan& plan) {
  std::vector<RankCost> costs(plan.devices());
  constexpr int kMostRanksApart = 16;
  std::map<const Program*, int> firsts;
  for (int rank = 0; rank < plan.devices(); ++rank) {
    const int first = firsts.try_emplace(&data_of(plan).program_of(rank), rank).first->second;
    costs[rank] = first < rank && plan.devices() > kMostRanksApart ? costs[first]
                                                                   : cost_of(data_of(plan), rank);
  }
  return costs;
}

int64_t reserve_of(const Plan& plan) {
  return reserve_bytes(plan.options().device) +
         overhead_of(data_of(plan), cluster_of(plan.options())).bytes();
}

Fit judge_fit_on_this_host(const std::vector<RankCost>& costs) {
  const auto reserve = static_cast<double>(reserve_bytes(DeviceKind::kCpu));
  double needed = 0;
  for (const RankCost& cost : costs) needed += static_cast<double>(cost.arena_bytes) + reserve;
  const auto there = static_cast<double>(usable_memory());
  return {needed <= there,
          fmt::format("the job needs {}, with a reserve of {} a worker, and this host has {}",
                      show_bytes(needed), show_bytes(reserve), show_bytes(there))};
}

Fit judge_fit(const Plan& plan, const std::vector<RankCost>& costs, const JobFlags& flags) {
  const PlanOptions& options = plan.options();
  const bool cuda = options.device == DeviceKind::kCuda;
  const Cluster cluster = cluster_of(options);
  const int64_t room = room_for_arena(cluster, plan.devices());
  Fit fit;
  if (flags.memory > 0) {
    fit = judge_fullest_rank(plan, flags.memory, "--memory is");
  } else if (!flags.cluster.empty() && room > 0) {
    fit = judge_fullest_rank(plan, cuda ? cluster.memory : room + reserve_bytes(options.device),
                             "a device of the cluster has");
  } else if (!cuda) {
    fit = judge_fit_on_this_host(costs);
  } else if (room == 0) {
    fit = {true, "the cluster sets no limit to a GPU's memory"};
  } else {
    fit = judge_fullest_rank(plan, cluster.memory,
                             options.gpu ? fmt::format("this host's {} has", options.gpu->name)
                                         : "without --memory a GPU is taken to have");
  }
  if (const auto& search = PlanAccess::get(plan).search; search && !fit.fits)
    fit.reason += "; " + describe_miss(plan, search->limit);
  return fit;
}

}  // namespace shardwright::internal
