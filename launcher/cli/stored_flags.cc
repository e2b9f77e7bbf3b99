#include "launcher/cli/stored_flags.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/io/files.h"
#include "launcher/job/settings.h"
#include "launcher/run/resume.h"
#include "runtime/checkpoint/folder.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

std::string uncompared(std::string_view name) {
  return fmt::format("{}{}", kUncomparedPrefix, name);
}

// A setting holds UTF-8 and a path any bytes, so words are stored with C's escapes, one a line.
std::string joined(const Words& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : "\n") + absl::CEscape(word);
  return text;
}

Words words_in(const std::string& text) {
  Words words = absl::StrSplit(text, '\n', absl::SkipEmpty());
  for (std::string& word : words) absl::CUnescape(std::string(word), &word);
  return words;
}

// A run may be resumed from any folder.
std::string whole_path(const fs::path& path) { return fs::absolute(path).string(); }

template <typename Paths>
Words whole_paths(const Paths& paths) {
  Words words;
  words.reserve(paths.size());
  for (const auto& path : paths) words.push_back(whole_path(path));
  return words;
}

Words data_words(const data::Dataset& dataset) {
  if (const auto* tokens = std::get_if<data::Tokens>(&dataset)) return whole_paths(tokens->paths);
  Words words;
  for (const auto& [name, path] : std::get<data::ArrayFiles>(dataset).files)
    words.push_back(name + "=" + whole_path(path));
  return words;
}

// Sets each flag that the user has not given, and that the settings record.
class Taker {
 public:
  Taker(const Attrs& settings, const JobFlags& flags) : settings_(settings), given_(flags.given) {}

  bool is_open(const char* flag) const { return !given_.contains(flag); }

  template <typename Stored, typename Field>
  void value(const char* flag, const std::string& name, Field& field) const {
    if (const auto stored = find_setting<Stored>(settings_, name); stored && is_open(flag))
      field = *stored;
  }

  void words(const char* flag, const std::string& name, Words& field) const {
    if (const auto text = find_setting<std::string>(settings_, name); text && is_open(flag))
      field = words_in(*text);
  }

  void word(const char* flag, const std::string& name, std::string& field) const {
    Words all;
    words(flag, name, all);
    if (!all.empty()) field = all[0];
  }

  // An enum is stored under the name that `spell` gives it.
  template <typename Enum, typename Spell>
  void choice(const char* flag, const std::string& name, Enum last, const Spell& spell,
              std::optional<Enum>& field) const {
    const auto text = find_setting<std::string>(settings_, name);
    for (int number = 0; text && is_open(flag) && number <= static_cast<int>(last); ++number) {
      if (spell(static_cast<Enum>(number)) == *text) field = static_cast<Enum>(number);
    }
  }

 private:
  const Attrs& settings_;
  const std::set<std::string, std::less<>>& given_;
};

void take_model(const RunState& stored, const Taker& take, JobFlags& flags) {
  take.word("--model", uncompared("model"), flags.model);
  take.word("--loss", "loss", flags.loss);
  take.words("--plugin", uncompared("plugins"), flags.plugins);
  take.value<int64_t>("--global-batch", "global_batch", flags.global_batch);
  // A graph's file has its own sizes, which the checkpoint's are only compared with.
  if (find_setting<std::string>(stored.model, "family") == "graph" &&
      take.is_open("--global-batch"))
    flags.global_batch = 0;
  Taker(stored.model, flags).value<int64_t>("--seq", "seq", flags.seq);
  if (!is_from_command(stored)) take.value<int64_t>("--seq", "seq", flags.seq);
  if (is_from_command(stored) && take.is_open("--seed")) flags.seed = stored.seed;
  take.value<double>("--dropout", uncompared("dropout"), flags.dropout);

  flags.stored_record = find_setting<std::string>(stored.model, kProvenance).value_or("");
  // Checkpoints of version 1 have the adapters only in their provenance.
  const auto record = nlohmann::json::parse(flags.stored_record, nullptr, false);
  Attrs lora = stored.settings;
  if (is_from_command(stored) && record.contains("lora")) {
    lora.try_emplace("lora_rank", record["lora"].value("rank", int64_t{0}));
    lora.try_emplace("lora_dropout", record["lora"].value("dropout", 0.0));
  }
  const Taker take_lora(lora, flags);
  take_lora.value<int64_t>("--lora-rank", "lora_rank", flags.lora.rank);
  take_lora.value<double>("--lora-dropout", "lora_dropout", flags.lora.dropout);
  take_lora.words("--lora-targets", uncompared("lora_targets"), flags.lora.targets);
  if (flags.lora.rank > 0)
    Taker(stored.model, flags).value<double>("--lora-alpha", "lora_alpha", flags.lora.alpha);
}

void take_optimizer(const RunState& stored, const Taker& take, JobFlags& flags) {
  flags.stored_optimizer = stored_optimizer(stored.settings);
  if (!flags.stored_optimizer) return;
  const lr::Schedule& rate = flags.stored_optimizer->lr;
  if (take.is_open("--lr")) flags.lr = rate.peak;
  if (take.is_open("--lr-schedule")) flags.decay = rate.decay;
  if (take.is_open("--warmup-steps")) flags.warmup_steps = rate.warmup_steps;
  take.value<double>("--weight-decay", "weight_decay", flags.weight_decay);
  take.value<double>("--clip-norm", "clip_norm", flags.clip_norm);
  if (take.is_open("--optimizer-dtype") &&
      find_setting<std::string>(stored.settings, "optimizer_dtype") == "bf16")
    flags.optimizer_dtype = DType::kBFloat16;
  if (!take.is_open("--epochs")) return;
  // A run that a script started records no step count, so it ends where its learning-rate schedule
  // does.
  take.value<int64_t>("--steps", "schedule_steps", flags.steps);
  take.value<int64_t>("--steps", "steps", flags.steps);
}

// Takes the flags that say how the devices compute. A saved plan fixes all of them, and a cluster
// fixes the kind of device.
void take_arithmetic(const Taker& take, JobFlags& flags) {
  Words expansions;
  take.words("--expansion", "expansions", expansions);
  for (const std::string& choice : expansions)
    flags.expansions.insert(std::pair<std::string, std::string>(absl::StrSplit(choice, '=')));
  if (!take.is_open("--plan")) return;
  const auto spell = [](auto value) { return to_string(value); };
  take.choice("--precision", "precision", Precision::kFp64, spell, flags.precision);
  take.value<bool>("--attention", "fused_attention", flags.fused_attention);
  take.value<bool>("--deterministic", "deterministic", flags.deterministic);
  if (take.is_open("--cluster"))
    take.choice("--device", uncompared("device"), DeviceKind::kCuda, spell, flags.device);
}

void take_run(const Taker& take, bool resumes, JobFlags& flags, RunFlags& run) {
  take.words("--data", uncompared("data"), flags.data);
  // The flags that describe the old run's data do not apply to a new run on other data.
  if (resumes || take.is_open("--data")) {
    take.words("--val-data", "val_data", flags.val_data);
    take.word("--too-long", uncompared("too_long"), flags.too_long);
    take.word("--token-dtype", uncompared("token_dtype"), flags.token_dtype);
  }
  if (!flags.val_data.empty()) {
    take.value<int64_t>("--eval-every", "eval_every", run.eval_every);
    take.value<int64_t>("--eval-batches", "eval_batches", run.eval_batches);
  }
  if (!resumes) return;
  take.value<int64_t>("--save-every", "save_every", run.settings.save_every);
  take.value<double>("--save-minutes", "save_minutes", run.settings.save_minutes);
  take.value<int64_t>("--keep-last", "keep_last", run.settings.keep_last);
  take.value<int64_t>("--skip-bad-steps", "skip_bad_steps", run.settings.skip_bad_steps);
}

}  // namespace

void record_flags(const JobFlags& flags, const RunFlags& run, const ModelJob& job, const Plan& plan,
                  Attrs& settings) {
  Words expansions;
  for (const auto& [library, name] : flags.expansions) expansions.push_back(library + "=" + name);
  settings.insert({{"steps", job.steps},
                   {"fused_attention", plan.options().fused_attention},
                   {"deterministic", plan.options().deterministic},
                   {"expansions", joined(expansions)},
                   {"val_data", joined(whole_paths(flags.val_data))},
                   {"eval_every", run.eval_every},
                   {"eval_batches", run.eval_batches},
                   {"save_every", run.settings.save_every},
                   {"save_minutes", run.settings.save_minutes},
                   {"keep_last", run.settings.keep_last},
                   {"skip_bad_steps", run.settings.skip_bad_steps}});
  if (std::holds_alternative<Tensor>(job.model)) settings["loss"] = joined({job.loss});
  if (job.lora)
    settings.insert({{"lora_rank", job.lora->rank}, {"lora_dropout", job.lora->dropout}});

  const auto keep = [&](std::string_view name, Attr value) {
    settings[uncompared(name)] = std::move(value);
  };
  const bool is_file =
      job.source ? job.source->name.empty() : std::holds_alternative<Tensor>(job.model);
  keep("model", joined({is_file ? whole_path(job.name) : job.name}));
  keep("data", joined(data_words(job.data)));
  keep("too_long", flags.too_long);
  keep("token_dtype", flags.token_dtype);
  keep("plugins", joined(whole_paths(flags.plugins)));
  keep("lora_targets", joined(flags.lora.targets));
  if (flags.dropout) keep("dropout", *flags.dropout);
  // A device that was not asked for is chosen again at each start.
  if (flags.device || !flags.cluster.empty() || !flags.plan.empty())
    keep("device", to_string(job.options.device));
  keep("devices", int64_t{plan.devices()});
  keep("parallel", joined({flags.plan.empty() ? flags.parallel : parallel_flag_of(plan)}));
  keep("memory", flags.memory);
  if (!flags.plan.empty()) keep("plan", joined({whole_path(flags.plan)}));
  if (!flags.cluster.empty())
    keep("cluster", joined({is_there(flags.cluster) ? whole_path(flags.cluster) : flags.cluster}));
  if (flags.pipeline_schedule)
    keep("pipeline_schedule", std::string(name_of(*flags.pipeline_schedule)));
}

void take_stored_flags(JobFlags& flags, RunFlags& run) {
  const RunSettings& settings = run.settings;
  std::optional<RunState> stored;
  if (settings.resume && !settings.out.empty()) stored = newest_state(settings.out);
  const bool resumes = stored.has_value();
  if (!resumes && !settings.init_from.empty())
    stored = Checkpoint(likely_checkpoint(settings.init_from)).state();
  if (!stored) return;

  const Taker take(stored->settings, flags);
  take_model(*stored, take, flags);
  take_optimizer(*stored, take, flags);
  take_arithmetic(take, flags);
  take_run(take, resumes, flags, run);
  // A script's checkpoint of version 1 has no settings. The command resumed it with these defaults,
  // so it still does.
  if (resumes && stored->settings.empty()) {
    flags.lr = flags.lr.value_or(1e-3);
    flags.decay_all = flags.decay_all.value_or(true);
  }
  flags.stored = std::move(stored->settings);
}

void take_stored_layout(JobFlags& flags) {
  const Taker take(flags.stored, flags);
  const auto devices = find_setting<int64_t>(flags.stored, uncompared("devices"));
  if (!devices || !take.is_open("--plan") || fixes_device_count(flags.parallel)) return;
  if (flags.devices == 0 && take.is_open("--cluster")) flags.devices = static_cast<int>(*devices);
  if (flags.devices != *devices) return;
  take.value<int64_t>("--memory", uncompared("memory"), flags.memory);
  if (take.is_open("--device") || find_setting<std::string>(flags.stored, uncompared("device")) ==
                                      to_string(flags.device.value_or(DeviceKind::kCpu)))
    take.word("--cluster", uncompared("cluster"), flags.cluster);
  if (!take.is_open("--parallel")) return;

  // A saved plan is taken if it is still there, and no flag asks for something that it fixes.
  std::string plan;
  take.word("--plan", uncompared("plan"), plan);
  const auto is_open = [&](const char* flag) { return take.is_open(flag); };
  if (!plan.empty() && is_there(plan) &&
      std::ranges::all_of(std::array{"--device", "--precision", "--attention", "--deterministic",
                                     "--pipeline-schedule", "--global-batch", "--seq"},
                          is_open)) {
    flags.plan = plan;
    return;
  }
  take.word("--parallel", uncompared("parallel"), flags.parallel);
  take.choice(
      "--pipeline-schedule", uncompared("pipeline_schedule"), PipelineSchedule::kZeroBubble,
      [](PipelineSchedule schedule) { return name_of(schedule); }, flags.pipeline_schedule);
}

}  // namespace shardwright::internal
