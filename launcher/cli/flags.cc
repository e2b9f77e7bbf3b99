#include "launcher/cli/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "core/base/error.h"
#include "launcher/cli/stored_flags.h"
#include "launcher/rpc/endpoint.h"
#include "models/language_model.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMaxSequences = 1 << 20;  // The longest sequence, and the largest batch.
constexpr double kMostSeconds = 1e6;

// A decimal number between two limits, which CLI11 alone would also take in octal, wrapped or NaN.
template <typename Number>
Number read_number(const std::string& flag, const std::string& text, Number low, Number high) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number >= low && number <= high)
    return number;
  if (!std::is_integral_v<Number> && high == std::numeric_limits<Number>::max())
    throw ValueError(
        fmt::format("{} takes a finite number, {} or more, not \"{}\"", flag, low, text));
  throw ValueError(fmt::format("{} takes a {}number from {} to {}, not \"{}\"", flag,
                               std::is_integral_v<Number> ? "whole " : "", low, high, text));
}

template <typename Number>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Number& number, Number low,
                        Number high, const std::string& help) {
  const auto read = [=, &number](const std::string& text) {
    number = read_number(flag, text, low, high);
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
         fmt::format("A Hugging Face name, folder or config.json, a graph's file, or a preset:\n{}",
                     fmt::join(models::preset_names(), ", ")))
      ->type_name("NAME|FILE");
  app.add_option("--revision", job.revision, "A branch, tag or commit of a model on the hub [main]")
      ->type_name("NAME");
  app.add_option("--data", job.data,
                 "Prepared data or token files; text for a model of 256\ntokens; or INPUT=FILE.npy "
                 "for each input of a graph")
      ->type_name("FILE");
  add_choice<std::string>(
      app, "--too-long", job.too_long, {{"drop", "drop"}, {"truncate", "truncate"}},
      "For a conversation that exceeds --seq\n[drop, but refuse if that is most of them]");
  app.add_option("--token-dtype", job.token_dtype,
                 "Of .bin files with no header or index, as in uint32\n[uint16, but refuse a file "
                 "that leaves it in doubt]")
      ->transform([](const std::string& text) { return CLI::detail::to_lower(text); })
      ->type_name("TYPE");
  app.add_option("--loss", job.loss, "A graph's tensor to train on [its first scalar output]")
      ->type_name("NAME");
  add_number<int64_t>(app, "--global-batch", job.global_batch, 1, kMaxSequences,
                      "Sequences in a step, over all devices [the model's]");
  add_number<int64_t>(app, "--seq", job.seq, 1, kMaxSequences,
                      "Tokens in a sequence [the model's]");
  add_number<uint64_t>(app, "--seed", job.seed, 0, UINT64_MAX,
                       "Of the first weights and the samples' order [0]");
}

void add_tuning_flags(CLI::App& app, JobFlags& job) {
  app.option_defaults()->group("Fine-tuning");
  const auto read = [&](const std::string& text) {
    job.dropout = read_number("--dropout", text, 0.0, 1.0);
  };
  app.add_option_function<std::string>("--dropout", read, "In place of the model's own")
      ->type_name("X");
  add_number<int64_t>(app, "--lora-rank", job.lora.rank, 1, 4096,
                      "Freeze the model, and train adapters of this rank");
  add_number(app, "--lora-alpha", job.lora.alpha, 1e-6, 1e6,
             "Their scale, times the rank [twice the rank]");
  add_number(app, "--lora-dropout", job.lora.dropout, 0.0, 1.0, "Of their inputs [0]");
  app.add_option(
         "--lora-targets", job.lora.targets,
         "Their layers, as in q_proj,lm_head,embed_tokens\n[all-linear: all but those last two]")
      ->delimiter(',')
      ->type_name("LIST")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_count_and_kind(CLI::App& app, JobFlags& job, const std::string& usual_count) {
  app.option_defaults()->group("Devices");
  add_number(app, "--devices", job.devices, 1, kMaxDevices,
             fmt::format("How many, one worker each [{}]", usual_count));
  add_choice(app, "--device", job.device, {{"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}},
             "[cuda if this host has an NVIDIA GPU, even one that cannot be used]");
}

void add_size(CLI::App& app, const std::string& flag, int64_t& bytes, const std::string& help) {
  app.add_option(flag, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1}, INT64_MAX).description(""))
      ->type_name("SIZE");
}

void add_memory(CLI::App& app, JobFlags& job) {
  add_size(app, "--memory", job.memory, "Of each device, as in 80GB [cpu: this host's, shared]");
}

void add_device_flags(CLI::App& app, JobFlags& job) {
  add_count_and_kind(app, job, "the degrees' product,\nor the tasks or slots");
  app.add_option("--parallel", job.parallel,
                 "auto, or a list of dp, tp, pp, cp, ep=N (one may be -1),\n"
                 "sp=0|1, num_micro_batches or micro_batch_size=N,\n"
                 "virtual=N, zero=0|1|2|3, zero_group=N, and\n"
                 "recompute=none|selective|full; or both [auto]")
      ->type_name("LIST");
  app.add_option("--cluster", job.cluster,
                 "To plan for: a100, h100 or h200, as in h100:8x8; or a\nTOML file, such as "
                 "calibrate writes")
      ->type_name("KIND:NxM|FILE");
  app.add_option("--plan", job.plan, "One that `plan --save` wrote, in place of a search")
      ->type_name("FILE");
  add_choice(app, "--precision", job.precision,
             {{"fp32", Precision::kFp32},
              {"tf32", Precision::kTf32},
              {"bf16-mixed", Precision::kBf16Mixed},
              {"fp64", Precision::kFp64}},
             "[bf16-mixed on cuda, fp32 on cpu]");
  add_choice(app, "--attention", job.fused_attention, {{"fused", true}, {"unfused", false}},
             "unfused runs a block of queries at a time on matmuls [fused]");
  const auto read_expansions = [&](const std::vector<std::string>& choices) {
    for (const std::string& choice : choices) {
      const size_t sign = choice.find('=');
      if (sign == std::string::npos)
        throw ValueError(fmt::format("--expansion takes LIBRARY=NAME, not \"{}\"", choice));
      job.expansions[choice.substr(0, sign)] = choice.substr(sign + 1);
    }
  };
  app.add_option_function<std::vector<std::string>>("--expansion", read_expansions,
                                                    "How a library's nodes run, as in blas=pure")
      ->type_name("LIBRARY=NAME")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.add_flag("--deterministic", job.deterministic,
               "A GPU repeats its results bit for bit, as a CPU does");
  add_choice(app, "--pipeline-schedule", job.pipeline_schedule,
             {{"gpipe", PipelineSchedule::kGPipe},
              {"1f1b", PipelineSchedule::kOneFOneB},
              {"interleaved", PipelineSchedule::kInterleaved},
              {"zero_bubble", PipelineSchedule::kZeroBubble}},
             "The order of micro-batches [1f1b, or as searched]");
  add_memory(app, job);
}

void add_optimizer_flags(CLI::App& app, JobFlags& job, int64_t default_steps) {
  using Decay = lr::Schedule::Decay;
  app.option_defaults()->group("Optimizer (AdamW, with betas 0.9 and 0.95)");
  add_number<int64_t>(app, "--steps", job.steps, 1, kMaxSteps,
                      fmt::format("The step at which the run ends [{}]", default_steps));
  add_number(app, "--epochs", job.epochs, 1e-9, 1e9, "Passes over the data, in place of --steps");
  const auto read_rate = [&](const std::string& text) {
    job.lr = read_number("--lr", text, 0.0, std::numeric_limits<double>::max());
  };
  app.add_option_function<std::string>("--lr", read_rate,
                                       "The peak learning rate [0.001 from random weights,\n2e-05 "
                                       "from pretrained ones, 0.0002 with LoRA]")
      ->type_name("X");
  add_choice(app, "--lr-schedule", job.decay,
             {{"constant", Decay::kNone}, {"cosine", Decay::kCosine}, {"linear", Decay::kLinear}},
             "Its decay to 0, after the warm-up [constant]");
  add_number<int64_t>(app, "--warmup-steps", job.warmup_steps, 0, kMaxSteps,
                      fmt::format("Over which it rises from 0 [{}]", job.warmup_steps));
  add_real(app, "--weight-decay", job.weight_decay, "Of all but norms' gains and biases");
  app.add_flag_function(
      "--decay-all", [&](int64_t count) { job.decay_all = count > 0; },
      "Decay norms' gains and biases too");
  add_choice(app, "--optimizer-dtype", job.optimizer_dtype,
             {{"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}},
             "Of its state; bf16 rounds stochastically [fp32]");
  add_real(app, "--clip-norm", job.clip_norm, "The largest gradient norm, or 0 for no limit");
}

CLI::App& add_job_command(CLI::App& app, const std::string& name, const std::string& help,
                          JobFlags& job, int64_t default_steps) {
  CLI::App& command = *app.add_subcommand(name, help);
  add_model_flags(command, job);
  add_tuning_flags(command, job);
  add_device_flags(command, job);
  add_optimizer_flags(command, job, default_steps);
  command.option_defaults()->group("Options");
  return command;
}

void add_seconds(CLI::App& app, const std::string& flag, std::optional<double>& seconds,
                 const std::string& help) {
  const auto read = [=, &seconds](const std::string& text) {
    seconds = read_number(flag, text, 1.0, kMostSeconds);
  };
  app.add_option_function<std::string>(flag, read, help)->type_name("SECONDS");
}

void add_host_flags(CLI::App& app, RunSettings& settings) {
  app.option_defaults()->group(
      "Hosts (under srun, mpirun or Kubernetes, all the tasks are one job)");
  app.add_option("--hostfile", settings.hostfile,
                 "Start the workers on these hosts, through mpirun")
      ->type_name("FILE");
  app.add_flag("--local", settings.local, "Keep to this host, even as one of several tasks");
  app.add_option("--address", settings.address,
                 "The coordinator's address, name or interface\n[loopback for one host, else all]")
      ->type_name("NAME");
  add_number(app, "--port", settings.port, 0, UINT16_MAX, "The coordinator's [any that is free]");
  // The first to be read decides, so that the command line overrides a file.
  const auto choose_tls = [&settings](bool on) {
    return
        [&settings, on](int64_t votes) { settings.tls = settings.tls.value_or((votes > 0) == on); };
  };
  app.add_flag_function("--tls", choose_tls(true), "Encrypt every RPC, even on loopback");
  app.add_flag_function("--no-tls", choose_tls(false),
                        "Send RPCs in the clear, even between hosts");
  add_seconds(app, "--hang-timeout", settings.hang_timeout,
              "For a rank to answer, or the job to make progress [300]");
  add_seconds(app, "--start-timeout", settings.start_timeout,
              "For the workers to start [120 on one host, 30 on\nseveral, 900 on Kubernetes]");
}

void add_train_flags(CLI::App& app, JobFlags& job, RunFlags& run) {
  RunSettings& settings = run.settings;
  add_host_flags(app, settings);
  app.option_defaults()->group("The run");
  app.add_option("--out", settings.out, "Its folder, which all hosts share [runs/MODEL-TIME]")
      ->type_name("DIR");
  app.add_flag("--resume", settings.resume,
               "Continue from its newest sound checkpoint, if it has\none, whose settings stand "
               "for the flags left out");
  add_number<int64_t>(app, "--save-every", settings.save_every, 0, kMaxSteps,
                      "Steps between checkpoints [0: by --save-minutes alone]");
  add_number(app, "--save-minutes", settings.save_minutes, 0.0, kMostSeconds,
             "The most minutes between checkpoints, or 0; the\nnewest two of these stay [10]");
  add_number<int64_t>(app, "--keep-last", settings.keep_last, 0, kMaxSteps,
                      "How many of the other checkpoints stay [0: all]");
  app.add_option("--init-from", settings.init_from,
                 "A run or checkpoint whose weights and optimizer\nstate this new run starts from")
      ->type_name("RUN");
  add_number<int64_t>(
      app, "--skip-bad-steps", settings.skip_bad_steps, 0, kMaxSteps,
      "How many steps in a row that are not finite to\npass over [0: save, and stop]");
  add_number(app, "--restarts", settings.restarts, 0, INT32_MAX,
             "How often to start again after a rank fails [0]");
  add_number(app, "--min-devices", settings.min_devices, 1, kMaxDevices,
             "After a lost host, plan again for the devices that\nremain, down to this many [all]");
  add_number(app, "--stop-status", settings.stop_status, 0, 255,
             "The exit status after `shardwright stop` [75]");
  const auto read_port = [&](const std::string& text) {
    settings.metrics_port = read_number("--metrics-port", text, 0, UINT16_MAX);
  };
  app.add_option_function<std::string>("--metrics-port", read_port,
                                       "Serve Prometheus here; 0 for any that is free")
      ->type_name("N");
  app.add_flag("--profile", run.profile, "Time each kernel, in every step but the first");
  app.option_defaults()->group("Validation");
  app.add_option("--val-data", job.val_data, "Token files to report the loss and perplexity on")
      ->type_name("FILE")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  add_number<int64_t>(app, "--eval-every", run.eval_every, 0, kMaxSteps,
                      "Steps between reports [0: at the start and the end]");
  add_number<int64_t>(app, "--eval-batches", run.eval_batches, 1, kMaxSteps,
                      "The most to take from its start [100]");
  app.option_defaults()->group("Options");
}

CLI::App& add_run_command(CLI::App& app, const std::string& name, const std::string& help,
                          Flags& flags) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("DIR", flags.run.settings.out, "The run's --out")->type_name("")->required();
  return command;
}

// One that starts workers as `train` would, but has no model.
CLI::App& add_host_command(CLI::App& app, const std::string& name, const std::string& help,
                           Flags& flags) {
  CLI::App& command = *app.add_subcommand(name, help);
  add_count_and_kind(command, flags.job, "the tasks or slots;\non one host, its GPUs or 2");
  add_host_flags(command, flags.run.settings);
  command.option_defaults()->group("Options");
  command
      .add_option("--folder", flags.run.settings.out, "One that all hosts share [the current one]")
      ->type_name("DIR");
  return command;
}

void add_plugins(CLI::App& app, Flags& flags) {
  app.add_option("--plugin", flags.job.plugins,
                 "A native library of nodes, which every host has at that path")
      ->type_name("FILE")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_export(CLI::App& app, ExportFlags& flags) {
  CLI::App& command = *app.add_subcommand("export", "Write a checkpoint as a Hugging Face folder");
  command.add_option("FROM", flags.from, "A run's --out, or a checkpoint")
      ->type_name("")
      ->required();
  command.add_option("TO", flags.to, "A new folder")->type_name("")->required();
  add_choice(command, "--dtype", flags.options.dtype,
             {{"fp32", DType::kFloat32}, {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}},
             "[as imported, but fp32 for a tensor that this would round]");
  command
      .add_option("--tokenizer", flags.options.tokenizer,
                  "Its folder [the one it was trained with]")
      ->type_name("DIR");
  add_size(command, "--shard-size", flags.options.shard_bytes, "The most in one file [5GiB]");
  command.add_flag("--adapter", flags.options.adapter,
                   "Only LoRA's matrices, for peft [merge them]");
}

void add_public_commands(CLI::App& app, Flags& flags) {
  CLI::App& train = add_job_command(app, "train", "Train a model on worker processes", flags.job,
                                    kDefaultTrainSteps);
  add_train_flags(train, flags.job, flags.run);
  CLI::App& plan =
      add_job_command(app, "plan", "Print how a job would be distributed, and its cost", flags.job,
                      kDefaultTrainSteps);
  plan.add_flag("--nodes", flags.plan.nodes,
                "Also list each node's sharding and collectives, and each rank's cost");
  plan.add_flag("--kernels", flags.plan.kernels,
                "Also count a step's launches and bytes, by kernel");
  plan.add_flag("--marks", flags.plan.marks, "Print its choices as marks, in Python");
  plan.add_option("--dump-passes", flags.plan.dump_passes,
                  "Write the graph after each of the planner's passes into this folder")
      ->type_name("DIR");
  plan.add_option("--html", flags.plan.html, "Write it as one page [plan.html]")
      ->expected(0, 1)
      ->default_str("plan.html")
      ->type_name("FILE");
  plan.add_option("--save", flags.plan.save, "Write it, for train --plan")->type_name("FILE");
  CLI::App& verify = add_job_command(app, "verify", "Compare a job with one device, in float64",
                                     flags.job, kDefaultVerifySteps);

  CLI::App& doctor =
      add_host_command(app, "doctor", "Examine the hosts, and name the odd one out", flags);
  CLI::App& calibrate =
      add_host_command(app, "calibrate", "Time the hosts, and write a file for --cluster", flags);
  add_memory(calibrate, flags.job);
  calibrate.add_option("-o,--output,--out", flags.cluster_file, "[cluster.toml]")
      ->type_name("FILE");
  app.add_subcommand("prepare", "Tokenize text, JSON Lines or Parquet, for train --data");
  add_export(app, flags.exported);
  app.add_subcommand("generate", "Continue a text with an export, or a Hugging Face model");
  CLI::App& status = add_run_command(app, "status", "Show a run, during it or after it", flags);
  add_run_command(app, "top", "Watch a run's workers, with the straggler marked", flags);
  CLI::App& trace =
      add_run_command(app, "trace", "Record a few steps of every rank, for Perfetto", flags);
  trace
      .add_option("-o,--output", flags.trace.file,
                  "Trace events if it ends in .json [DIR/trace.pftrace]")
      ->type_name("FILE");
  add_number(trace, "--steps", flags.trace.steps, 1, 1000, "How many [3]");
  add_seconds(trace, "--timeout", flags.trace.timeout,
              "After which a stuck rank says where it is [by the pace]");
  add_run_command(app, "save", "Make a run save a checkpoint, and wait for it", flags);
  add_run_command(app, "stop", "Make a run save a checkpoint and exit with 75", flags);

  CLI::App& libraries =
      *app.add_subcommand("libraries", "List the libraries, and what can run here");
  for (CLI::App* command : {&train, &plan, &verify, &libraries}) add_plugins(*command, flags);
  for (CLI::App* command : {&plan, &verify, &doctor, &status, &libraries})
    command->add_flag("--json", flags.json, "Print JSON");
  for (CLI::App* command : {&train, &plan, &verify, &doctor}) {
    command
        ->add_option("--config", flags.config,
                     "A TOML file of flags, which those given here override")
        ->type_name("FILE");
  }
}

// Those that a launcher starts. No help lists an empty group.
void add_hidden_commands(CLI::App& app, Flags& flags) {
  CLI::App& worker = *app.add_subcommand("worker")->group("");
  worker.allow_extras();  // So that it gets as far as to be refused by a later release.
  worker.add_option("--job", flags.worker.job)->required();
  worker.add_option("--launch", flags.worker.launch)->required();
  worker.add_option("--logs", flags.worker.logs)->required();
  worker.add_option("--attempt", flags.worker.attempt);
  worker.add_option("--ranks", flags.worker.ranks);
  worker.add_option("--patience", flags.worker.patience);
  add_plugins(worker, flags);
  worker.add_flag("--under-mpirun", flags.worker.under_mpirun);
  worker.add_option("--siblings", flags.worker.siblings);
  worker.add_option("--first-rank", flags.worker.first_rank);
  worker.add_option("--first-local-rank", flags.worker.first_local_rank);
  worker.add_flag("--device-by-default", flags.worker.device_by_default);
  worker.add_flag("--deterministic", flags.worker.deterministic);
  worker.add_option("--python-packages", flags.worker.python_packages)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);

  CLI::App& supervisor = *app.add_subcommand("supervisor")->group("");
  supervisor.add_option("--scratch", flags.supervisor.scratch)->required();
  supervisor.add_option("--copies", flags.supervisor.copies);
  supervisor.add_option("--first-rank", flags.supervisor.first_rank);
  supervisor.add_option("--mpi-ranks", flags.supervisor.mpi_ranks);
  supervisor.add_option("--ranks-per-task", flags.supervisor.ranks_per_task);
  supervisor.add_option("--attempt", flags.supervisor.attempt);
  supervisor.add_option("command", flags.supervisor.command)->required();
}

std::set<std::string, std::less<>> given_flags(const CLI::App& command) {
  std::set<std::string, std::less<>> names;
  for (const CLI::Option* option : command.get_options()) {
    if (option->count() > 0) names.insert(option->get_name());
  }
  return names;
}

// One file serves every command, so each passes over the keys that are only for another.
void apply_config(CLI::App& app, CLI::App& command, Flags& flags) {
  // Either of --steps and --epochs on the command line overrides both in the file.
  const auto is_length = [](const std::string& flag) {
    return flag == "--steps" || flag == "--epochs";
  };
  const bool has_length = std::ranges::any_of(given_flags(command), is_length);
  for (const ConfigEntry& entry : read_config(flags.config)) {
    const auto refuse = [&](const std::string& why) { throw ValueError(entry.place + ": " + why); };
    const auto has_it = [&](const CLI::App* each) {
      return each->get_option_no_throw("--config") != nullptr &&
             each->get_option_no_throw(entry.flag) != nullptr;
    };
    if (entry.flag == "--config" || entry.flag == "--help" || app.get_subcommands(has_it).empty())
      refuse(fmt::format("\"{:.60}\" is not a flag", entry.flag.substr(2)));
    CLI::Option* option = command.get_option_no_throw(entry.flag);
    if (option == nullptr || option->count() > 0 || (has_length && is_length(entry.flag))) continue;
    if (entry.values.size() != 1 && option->get_expected_max() <= 1)
      refuse(entry.flag + " takes one value");
    if (option->get_expected_min() == 0 && entry.values[0] != "true" && entry.values[0] != "false")
      refuse(entry.flag + " takes true or false");
    try {
      option->add_result(entry.values)->run_callback();
    } catch (const CLI::Error& error) {
      refuse(error.what());
    } catch (const ValueError& error) {
      refuse(error.what());
    }
    flags.from_config.push_back(entry);
  }
}

void complete_job(const CLI::App& command, Flags& flags) {
  JobFlags& job = flags.job;
  job.given = given_flags(command);
  if (job.given.contains("--steps") && job.given.contains("--epochs"))
    throw ValueError("give --steps or --epochs, not both");
  take_stored_flags(job, flags.run);
  if (job.given.contains("--model") || !job.model.empty() || !job.plan.empty()) return;
  const RunSettings& settings = flags.run.settings;
  if (settings.resume && settings.out.empty()) throw ValueError("--resume needs the run's --out");
  const bool continues = settings.resume || !settings.init_from.empty();
  throw ValueError(fmt::format("--model is required{}. See shardwright {} --help.",
                               continues ? ", as there is no checkpoint that names one" : "",
                               flags.command));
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
    what = "a command is required, such as train, plan or status";
  }
  return fmt::format("{}. See shardwright {}--help.", what,
                     commands.empty() ? "" : commands[0]->get_name() + " ");
}

}  // namespace

std::optional<Flags> parse_flags(int argc, char** argv) {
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
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw ValueError(explain(app, error));
  }

  CLI::App& command = *app.get_subcommands()[0];
  flags.command = command.get_name();
  if (!flags.config.empty()) apply_config(app, command, flags);
  if (command.get_option_no_throw("--model") != nullptr) complete_job(command, flags);
  return flags;
}

}  // namespace shardwright::internal
