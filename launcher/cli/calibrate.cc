// `calibrate`: times plans on real workers, and fits a cluster's constants to those times.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "core/base/units.h"
#include "core/io/files.h"
#include "kernels/devices.h"
#include "launcher/cli/calibration_plans.h"
#include "launcher/cli/temporary_workers.h"
#include "launcher/job/coordinator.h"
#include "launcher/os/host.h"
#include "parallel/cost/fit.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

constexpr int kWarmSteps = 2;
constexpr int kFewestSteps = 7;
constexpr std::chrono::seconds kProbeTime(3);

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

struct Measured {
  std::vector<Sample> kernels;
  std::vector<Sample> transfers;
  double overhead = 0;  // Seconds of a step that are in no call.
  int hosts = 1;
};

// A kernel's time is the slowest rank's, as the others would wait for that. A transfer's is the
// quickest's, which waited for no other.
Measured measure(const TemporaryWorkers& workers, const Plan& plan) {
  const std::shared_ptr<const PlanData> data = PlanAccess::get(plan).data;
  const Program& program = data->program_of(0);
  WorkerGroup& worker_group = workers.start(plan.devices());
  std::set<std::string> hosts;
  for (const WorkerInfo& worker : worker_group.wait_for_workers()) hosts.insert(worker.host);
  Coordinator coordinator(worker_group, data);
  std::vector<std::vector<double>> times(program.calls.size());
  std::vector<double> overheads;
  const Arrays no_feeds;
  const auto began = std::chrono::steady_clock::now();
  for (int step = 1;
       step <= kWarmSteps + kFewestSteps || std::chrono::steady_clock::now() < began + kProbeTime;
       ++step) {
    const auto start = std::chrono::steady_clock::now();
    coordinator.start_step({.step = step, .feeds = &no_feeds, .profile = true});
    const StepReport report = coordinator.finish_step();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (step <= kWarmSteps) continue;
    const auto busy = [](const RankReport& rank) {
      return rank.stats.compute_ms + rank.stats.comm_wait_ms;
    };
    const RankReport& slowest = *std::ranges::max_element(report.ranks, {}, busy);
    overheads.push_back(std::max(took.count() - busy(slowest) / 1e3, 0.0));
    for (size_t c = 0; c < times.size(); ++c) {
      const auto of_call = [&](const RankReport& rank) { return rank.stats.call_ms.at(c); };
      const bool moves = program.calls[c].kind == CallKind::kTransfer;
      times[c].push_back(
          of_call(moves ? *std::ranges::min_element(report.ranks, {}, of_call) : slowest) / 1e3);
    }
  }
  Measured measured{.overhead = median(overheads), .hosts = static_cast<int>(hosts.size())};
  for (size_t c = 0; c < times.size(); ++c) {
    const Call& call = program.calls[c];
    const double seconds = median(times[c]);
    if (seconds <= 0) continue;
    if (call.kind != CallKind::kTransfer) {
      measured.kernels.push_back(
          {seconds, [data, &call](const Timing& timing) { return timing.call(call); }});
    } else if (const Transfer& transfer = transfer_of(*data, call);
               transfer.kind != TransferKind::kSlice) {
      measured.transfers.push_back(
          {seconds, [data, &transfer](const Timing& timing) { return timing.transfer(transfer); }});
    }
  }
  return measured;
}

// The preset supplies the constants that are not measured. A host that only coordinates may have no
// GPU to ask.
Cluster nearest_preset(DeviceKind device) {
  if (device == DeviceKind::kCpu) return preset_node("cpu").value();
  const std::optional<GpuFacts> gpu = local_gpu();
  return gpu ? node_of(*gpu) : preset_node("h100").value();
}

class Calibration {
 public:
  explicit Calibration(const TemporaryWorkers& workers)
      : workers_(workers),
        cuda_(workers.device == DeviceKind::kCuda),
        cluster_(nearest_preset(workers.device)) {}

  // All the job's hosts are assumed to be like this one.
  Cluster run(int64_t memory) {
    const Measured kernels = measure(
        workers_, kernel_probe(workers_.device, cuda_ ? Precision::kBf16Mixed : Precision::kFp32,
                               workers_.ranks));
    cluster_.nodes = kernels.hosts;
    cluster_.levels[0].devices = cluster_.devices_per_node =
        (workers_.ranks + kernels.hosts - 1) / kernels.hosts;
    if (cuda_) {
      cluster_.memory = memory > 0 ? memory : cluster_.memory;
    } else {
      cluster_.cores = usable_cores();
      cluster_.memory = memory > 0 ? memory * cluster_.devices_per_node : memory_for_workers();
    }
    fit_kernels(kernels);
    const int per_node = cluster_.devices_per_node;
    if (per_node > 1 && workers_.ranks % per_node == 0)
      fit_links("Within a node", per_node, cluster_.levels.front());
    if (cluster_.nodes > 1) fit_links("Between nodes", workers_.ranks, cluster_.levels.back());
    if (!cuda_ && workers_.is_local && workers_.ranks > 1 && cluster_.cores > 1) fit_threads();
    return cluster_;
  }

 private:
  static void report(std::string_view what, const std::string& figures, double error) {
    std::cout << fmt::format("{}: {}, to within {:.0f}%\n", what, figures, 100 * error)
              << std::flush;
  }

  // The matmul rate is measured for one element width. Those of the other widths keep their ratios
  // to it.
  void fit_kernels(const Measured& measured) {
    Rates& rates = cluster_.rates;
    const Rates before = rates;
    double& matrix = cuda_ ? rates.matrix_16 : rates.matrix_32;
    const double error = fit(cluster_, workers_.ranks,
                             {&matrix, &rates.half_side, &rates.half_depth, &rates.attention,
                              &rates.half_keys, &rates.operations, &rates.bandwidth, &rates.launch},
                             measured.kernels);
    const double gain = matrix / (cuda_ ? before.matrix_16 : before.matrix_32);
    rates.matrix_16 = before.matrix_16 * gain;
    rates.matrix_32 = before.matrix_32 * gain;
    rates.matrix_64 = before.matrix_64 * gain;
    rates.step = measured.overhead;
    report(cuda_ ? "A GPU" : "A core",
           fmt::format("{}/s in matmuls, {}/s of memory", show_flops(matrix),
                       show_bytes(rates.bandwidth)),
           error);
  }

  void fit_links(std::string_view what, int group, Level& level) {
    const Measured measured = measure(workers_, link_probe(workers_.device, workers_.ranks, group));
    const double error =
        fit(cluster_, workers_.ranks, {&level.bandwidth, &level.latency, &level.reduction},
            measured.transfers);
    report(what,
           fmt::format("{}/s, {} a hop", show_bytes(level.bandwidth), show_seconds(level.latency)),
           error);
  }

  void fit_threads() {
    const Measured alone = measure(workers_, kernel_probe(workers_.device, Precision::kFp32, 1));
    const double error = fit(cluster_, 1, {&cluster_.rates.threading}, alone.kernels);
    report("A further thread", fmt::format("{:.2f} of the first", cluster_.rates.threading), error);
  }

  const TemporaryWorkers& workers_;
  bool cuda_;
  Cluster cluster_;
};

}  // namespace

int calibrate_command(const JobFlags& flags, RunSettings settings,
                      const std::filesystem::path& file) {
  if (!is_there(std::filesystem::absolute(file).parent_path()))
    refuse_file(file, "is in a folder that does not exist");
  return with_temporary_workers(
      flags, std::move(settings), "calibration", [&](const TemporaryWorkers& workers) {
        workers.launcher.wait_for_tasks();
        write_atomically(file, to_toml(Calibration(workers).run(flags.memory)));
        std::cout << fmt::format("Wrote {}, for --cluster.\n", file.string());
        return kExitDone;
      });
}

}  // namespace shardwright::internal
