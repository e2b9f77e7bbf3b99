// The `shardwright` command: flags in, an exit status out.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>

#include "core/error.h"
#include "launcher/command/commands.h"
#include "launcher/endpoint.h"
#include "launcher/keeper.h"
#include "launcher/worker.h"
#include "models/language_model.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMaxSequences = 1 << 20;  // The longest sequence, and the largest batch.
constexpr int64_t kMaxSteps = INT32_MAX;

// Everything that a command line can set.
struct Flags {
  JobFlags job;
  RunFlags run;
  bool json = false;
  bool kernels = false;
  WorkerOptions worker;
  KeeperOptions keeper;
};

// A decimal number between two limits, which CLI11 alone would also take in octal, wrapped or NaN.
template <typename Number>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Number& number, Number low,
                        Number high, const std::string& help) {
  const auto read = [=, &number](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error == std::errc() && end == text.data() + text.size() && number >= low &&
        number <= high) {
      return;
    }
    throw ValueError(
        std::is_integral_v<Number>
            ? fmt::format("{} takes a whole number from {} to {}, not \"{}\"", flag, low, high,
                          text)
            : fmt::format("{} takes a finite number, {} or more, not \"{}\"", flag, low, text));
  };
  return app.add_option_function<std::string>(flag, read, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X");
}

void add_real(CLI::App& app, const std::string& flag, double& number, const std::string& help) {
  add_number(app, flag, number, 0.0, std::numeric_limits<double>::max(),
             fmt::format("{} [{}]", help, number));
}

// One of a few words, in any letter case.
template <typename Value>
void add_choice(CLI::App& app, const std::string& flag, Value& value,
                const std::vector<std::pair<std::string, Value>>& choices,
                const std::string& help) {
  std::vector<std::string> words;
  words.reserve(choices.size());
  for (const auto& choice : choices) words.push_back(choice.first);
  const std::string listed = fmt::format("{}", fmt::join(words, "|"));
  const auto read = [=, &value](const std::string& text) {
    const auto found = std::find(words.begin(), words.end(), CLI::detail::to_lower(text));
    if (found == words.end()) {
      throw ValueError(fmt::format("{} takes {}, not \"{}\"", flag, listed, text));
    }
    value = choices[found - words.begin()].second;
  };
  app.add_option_function<std::string>(flag, read, help)->type_name(listed);
}

void add_model_flags(CLI::App& app, JobFlags& job) {
  app.option_defaults()->group("Model and data");
  app.add_option(
         "--model", job.model,
         fmt::format("A graph's file, or a preset:\n{}", fmt::join(models::preset_names(), ", ")))
      ->type_name("NAME|FILE")
      ->required();
  app.add_option("--data", job.data,
                 "Token files; text for a model of 256 tokens; or\nINPUT=FILE.npy for each input "
                 "of a graph")
      ->type_name("FILE");
  app.add_option("--loss", job.loss, "A graph's tensor to train on [its first scalar output]")
      ->type_name("NAME");
  add_number<int64_t>(app, "--global-batch", job.global_batch, 1, kMaxSequences,
                      "Sequences in a step, over all devices [the model's]");
  add_number<int64_t>(app, "--seq", job.seq, 1, kMaxSequences,
                      "Tokens in a sequence [the model's]");
  add_number<uint64_t>(app, "--seed", job.seed, 0, UINT64_MAX,
                       "Of the first weights and the samples' order [0]");
}

void add_device_flags(CLI::App& app, JobFlags& job) {
  app.option_defaults()->group("Devices");
  add_number(app, "--devices", job.devices, 1, kMaxDevices,
             "How many, one worker each [the degrees' product]");
  app.add_option("--parallel", job.parallel,
                 "auto, or a list of dp=N, tp=N, pp=N (one may be -1),\n"
                 "num_micro_batches=N or micro_batch_size=N, and\n"
                 "recompute=none|selective|full [auto: batch-parallel]")
      ->type_name("LIST");
  add_choice(app, "--device", job.device, {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}},
             "[cuda if this host has a GPU]");
  add_choice(app, "--precision", job.precision,
             {{"fp32", Precision::kFp32},
              {"bf16-mixed", Precision::kBf16Mixed},
              {"fp64", Precision::kFp64}},
             "[bf16-mixed on cuda, fp32 on cpu]");
  add_choice(app, "--attention", job.fused_attention, {{"fused", true}, {"unfused", false}},
             "unfused stores the scores [fused]");
  app.add_flag("--deterministic", job.deterministic,
               "A GPU repeats its results bit for bit, as a CPU does");
  add_choice(app, "--pipeline-schedule", job.pipeline_schedule,
             {{"gpipe", PipelineSchedule::kGPipe}, {"1f1b", PipelineSchedule::kOneFOneB}},
             "The order of micro-batches [1f1b]");
  app.add_option("--memory", job.memory, "Of each device, as in 80GB [cpu: this host's, shared]")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, INT64_MAX).description(""))
      ->type_name("SIZE");
}

void add_optimizer_flags(CLI::App& app, JobFlags& job, int64_t default_steps) {
  using Decay = lr::Schedule::Decay;
  app.option_defaults()->group("Optimizer (AdamW, with betas 0.9 and 0.95)");
  add_number<int64_t>(app, "--steps", job.steps, 1, kMaxSteps,
                      fmt::format("The step at which the run ends [{}]", default_steps));
  add_real(app, "--lr", job.lr, "The peak learning rate");
  add_choice(app, "--lr-schedule", job.decay,
             {{"constant", Decay::kNone}, {"cosine", Decay::kCosine}, {"linear", Decay::kLinear}},
             "Its decay to 0, after the warm-up [constant]");
  add_number<int64_t>(app, "--warmup-steps", job.warmup_steps, 0, kMaxSteps,
                      fmt::format("Over which it rises from 0 [{}]", job.warmup_steps));
  add_real(app, "--weight-decay", job.weight_decay, "Of every parameter");
  add_real(app, "--clip-norm", job.clip_norm, "The largest gradient norm, or 0 for no limit");
}

CLI::App& add_job_command(CLI::App& app, const std::string& name, const std::string& help,
                          JobFlags& job, int64_t default_steps) {
  CLI::App& command = *app.add_subcommand(name, help);
  add_model_flags(command, job);
  add_device_flags(command, job);
  add_optimizer_flags(command, job, default_steps);
  command.option_defaults()->group("Options");
  return command;
}

void add_public_commands(CLI::App& app, Flags& flags) {
  CLI::App& train = add_job_command(app, "train", "Train a model on worker processes", flags.job,
                                    kDefaultTrainSteps);
  train.add_option("--out", flags.run.out, "A folder that holds no run [runs/MODEL-TIME]")
      ->type_name("DIR");
  add_number(train, "--port", flags.run.port, 0, UINT16_MAX,
             "The coordinator's, on loopback [any that is free]");
  train.add_flag("--profile", flags.run.profile, "Time each kernel, in every step but the first");

  CLI::App& plan = add_job_command(app, "plan", "Print how a job would be spread, and its cost",
                                   flags.job, kDefaultTrainSteps);
  plan.add_flag("--kernels", flags.kernels, "Also count a step's launches and bytes, by kernel");
  CLI::App& verify = add_job_command(app, "verify", "Compare a job with one device, in float64",
                                     flags.job, kDefaultVerifySteps);
  CLI::App& status = *app.add_subcommand("status", "Show a run, during it or after it");
  status.add_option("DIR", flags.run.out, "The run's --out")->type_name("")->required();
  for (CLI::App* command : {&plan, &verify, &status}) {
    command->add_flag("--json", flags.json, "Print JSON");
  }
}

// Those that a launcher starts. No help lists an empty group.
void add_hidden_commands(CLI::App& app, Flags& flags) {
  CLI::App& worker = *app.add_subcommand("worker")->group("");
  worker.add_option("--coordinator", flags.worker.coordinator)->required();
  worker.add_option("--logs", flags.worker.logs)->required();
  worker.add_flag("--under-mpirun", flags.worker.under_mpirun);

  CLI::App& keeper = *app.add_subcommand("keeper")->group("");
  keeper.add_option("--scratch", flags.keeper.scratch)->required();
  keeper.add_option("--copies", flags.keeper.copies);
  keeper.add_option("command", flags.keeper.command)->required();
}

// An unknown word is named before a missing one, of which it may be the misspelling.
std::string explain(const CLI::App& app, const CLI::ParseError& error) {
  const auto commands = app.get_subcommands();
  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  std::string what = error.what();
  if (!unknown.empty()) {
    const char* kind = unknown[0].starts_with('-') ? "flag"
                       : commands.empty()          ? "command"
                                                   : "argument";
    what = fmt::format("unknown {} \"{}\"", kind, unknown[0]);
  } else if (commands.empty()) {
    what = "a command is required: train, plan, verify or status";
  }
  return fmt::format("{}. See shardwright {}--help.", what,
                     commands.empty() ? "" : commands[0]->get_name() + " ");
}

int run(int argc, char** argv) {
  CLI::App app("Trains a model on many devices, and computes what one device would.",
               "shardwright");
  app.set_version_flag("--version", "shardwright " + version());
  app.require_subcommand(1);
  app.option_defaults()->take_last();  // So that a flag added to a saved command line wins.
  app.footer(
      "Exit status: 0 done, 1 the job failed, 2 bad input, 75 stopped early with a checkpoint.");
  Flags flags;
  add_public_commands(app, flags);
  add_hidden_commands(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw ValueError(explain(app, error));
  }

  const std::string command = app.get_subcommands()[0]->get_name();
  if (command == "train") return train_command(flags.job, flags.run);
  if (command == "plan") return plan_command(flags.job, flags.json, flags.kernels);
  if (command == "verify") return verify_command(flags.job, flags.json);
  if (command == "status") return status_command(flags.run.out, flags.json);
  if (command == "worker") run_worker(flags.worker);
  if (command == "keeper") run_keeper(flags.keeper);
  return kExitDone;
}

int complain(std::string_view what, int status) {
  std::cerr << "shardwright: error: " << what << '\n';
  return status;
}

}  // namespace
}  // namespace shardwright::internal

int main(int argc, char** argv) {
  namespace sw = shardwright;
  using sw::internal::complain;
  try {
    return sw::internal::run(argc, argv);
  } catch (const sw::ValueError& error) {
    return complain(error.what(), sw::internal::kExitBadInput);
  } catch (const sw::TypeError& error) {
    return complain(error.what(), sw::internal::kExitBadInput);
  } catch (const sw::PlanError& error) {
    return complain(error.what(), sw::internal::kExitBadInput);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", sw::internal::kExitFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), sw::internal::kExitFailed);
  }
}
