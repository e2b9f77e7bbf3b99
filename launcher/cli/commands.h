// The subcommands of `shardwright`. Each returns its exit status, or throws.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/optim/optim.h"
#include "launcher/os/exit_status.h"
#include "launcher/run/run_settings.h"
#include "models/hf/export.h"
#include "models/lora.h"
#include "parallel/plan.h"

namespace shardwright::internal {

// The flags that `train`, `plan` and `verify` share.
struct JobFlags {
  std::string model;              // A preset, a Hugging Face model, or a graph's file.
  std::string revision;           // A branch, tag or commit of a model on the Hugging Face hub.
  std::vector<std::string> data;  // Token files, or NAME=FILE for each input of a graph.
  std::string too_long;           // These two are as in `data::Tokens`.
  std::string token_dtype;
  std::string loss;  // The name of a graph's loss.
  int devices = 0;   // 0: as many as the degrees need.
  std::string parallel = "auto";
  int64_t steps = 0;         // 0: the subcommand's default.
  double epochs = 0;         // In place of `steps`.
  int64_t global_batch = 0;  // 0: the preset's.
  int64_t seq = 0;           // 0: the preset's.
  std::optional<DeviceKind> device;
  std::optional<Precision> precision;
  bool fused_attention = true;
  bool deterministic = false;
  std::optional<PipelineSchedule> pipeline_schedule;
  uint64_t seed = 0;
  std::optional<double> lr;  // By default, one that suits the weights.
  lr::Schedule::Decay decay = lr::Schedule::Decay::kNone;
  int64_t warmup_steps = 0;
  double weight_decay = 0.1;
  std::optional<bool> decay_all;
  DType optimizer_dtype = DType::kFloat32;
  double clip_norm = 1;
  int64_t memory = 0;  // Bytes a device; 0 if not given.
  std::string cluster;
  std::string plan;  // The file of a saved plan.
  std::optional<double> dropout;
  Lora lora = {.rank = 0};  // A rank of 0 means no LoRA.
  std::vector<std::string> val_data;
  std::map<std::string, std::string> expansions;  // By library.
  std::vector<std::string> plugins;
  // The flags that the command line or --config gave, as in "--lr".
  std::set<std::string, std::less<>> given;
  // The settings, the model's record and the optimizer of the checkpoint that the run starts from,
  // if there is one.
  Attrs stored;
  std::string stored_record;
  std::optional<optim::Optimizer> stored_optimizer;
  // Not flags: whether the job is only planned, and whether all its workers are on this host.
  bool only_planned = false;
  bool on_this_host = true;
  bool has_worker_here = true;  // If so, this host's GPUs show what the job's are.
};

// The flags that only `plan` takes.
struct PlanFlags {
  bool nodes = false;
  bool kernels = false;
  bool marks = false;
  std::filesystem::path html;
  std::filesystem::path dump_passes;
  std::filesystem::path save;
};

constexpr int64_t kMaxSteps = INT32_MAX;
constexpr int64_t kDefaultTrainSteps = 100;
constexpr int64_t kDefaultVerifySteps = 2;

// The flags that only `train` takes.
struct RunFlags {
  RunSettings settings;  // With no `out`, the run gets a new folder under runs/.
  bool profile = false;
  int64_t eval_every = 0;  // 0: only before the first step and after the last.
  int64_t eval_batches = 100;
};

struct ExportFlags {
  std::filesystem::path from;
  std::filesystem::path to;
  hf::ExportOptions options;
};

struct TraceFlags {
  std::filesystem::path file;  // By default, in the run's folder.
  int steps = 3;
  std::optional<double> timeout;  // Seconds. By default, what the run's pace suggests.
};

// Runs `command` and returns its exit status. If it throws, prints the error and returns the status
// for that.
int run_and_complain(const std::function<int()>& command);

int train_command(JobFlags flags, RunFlags run);
int plan_command(JobFlags flags, const PlanFlags& wanted, bool json);
int verify_command(JobFlags flags, bool json);
int export_command(const ExportFlags& flags);
int status_command(const std::filesystem::path& out, bool json);
int libraries_command(bool json);
int top_command(const std::filesystem::path& out);
int trace_command(const std::filesystem::path& out, const TraceFlags& flags);
int save_command(const std::filesystem::path& out, bool stop);
// `doctor` reads only the number and the kind of devices from the job's flags.
int doctor_command(const JobFlags& flags, RunSettings settings, bool json);
// `calibrate` reads the number and the kind of devices, and the memory.
int calibrate_command(const JobFlags& flags, RunSettings settings,
                      const std::filesystem::path& file);

}  // namespace shardwright::internal
