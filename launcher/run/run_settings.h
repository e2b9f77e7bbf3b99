// Where a job runs, and what it keeps. Each is also a flag of `shardwright train`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace shardwright {

struct RunSettings {
  // The run's folder, through which `shardwright status`, `top`, `trace`, `save` and `stop` find
  // it. A job on several hosts needs one, on storage that they share.
  std::filesystem::path out = {};
  // Continues from the newest sound checkpoint there, or starts afresh if there has been none.
  bool resume = false;
  int64_t save_every = 0;  // Steps; 0 for never.
  // The most minutes between checkpoints, or 0. Of those saved for this reason, the newest two
  // stay.
  double save_minutes = 10;
  int64_t keep_last = 0;  // How many of the other checkpoints to keep; 0 for all.
  // A checkpoint, or a run's folder, from which a new run takes its weights and optimizer state.
  std::filesystem::path init_from = {};

  // How many steps in a row to pass over, whose loss, gradient or buffers are not finite.
  int64_t skip_bad_steps = 0;
  // While the workers read the data themselves: how often to start again after a rank fails.
  int restarts = 0;
  // After a lost host, it plans again for the devices that remain, down to this many. 0 needs all.
  int min_devices = 0;
  // The exit status after `shardwright stop`. Give 0 where a scheduler starts a job again on 75.
  int stop_status = 75;

  // The workers run on these hosts, through mpirun. Without it, a job that has an `out` and is one
  // of several tasks of Slurm, mpirun or Kubernetes spans them all, unless it is `local`.
  std::filesystem::path hostfile = {};
  bool local = false;

  // The coordinator's address, host name or interface. By default it is loopback for one host, and
  // every address for several.
  std::string address = {};
  int port = 0;  // 0 for any that is free, here and for Prometheus.
  std::optional<int> metrics_port = std::nullopt;
  // By default, TLS is on unless the coordinator listens on loopback.
  std::optional<bool> tls = std::nullopt;

  // In seconds: for a rank to answer or the job to make progress, and for the workers to start.
  std::optional<double> hang_timeout = std::nullopt;
  std::optional<double> start_timeout = std::nullopt;
};

}  // namespace shardwright
