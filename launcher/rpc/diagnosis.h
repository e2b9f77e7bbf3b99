// What the heartbeats say of a job's workers, in words.
#pragma once

#include <string>
#include <vector>

#include "launcher/rpc/endpoint.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

// How a rank's training steps have been going.
struct RankTiming {
  int64_t steps = 0;  // How many it has run.
  StepStats last = {};
  double busy_ms = 0;  // Computing and reading data, smoothed over recent steps.
  int64_t peak_resident_bytes = 0;
};

// A worker as its coordinator last heard of it.
struct WorkerView {
  WorkerInfo info;
  ActivitySnapshot activity = {};
  bool writing_checkpoint = false;
  int64_t resident_bytes = 0;
  Seconds silence = {};
  RankTiming timing = {};
};

// "rank 1 (pid 77 on node)"
std::string describe(const WorkerInfo& worker);
// "rank 3", "ranks 0-2, 5"
std::string describe_ranks(const std::vector<int>& ascending);

std::string describe_death(const WorkerInfo& worker);
std::string describe_silence(const std::vector<WorkerInfo>& silent, Seconds timeout);

std::string describe_dead_disk(const WorkerInfo& worker, bool saving, const std::string& path,
                               Seconds timeout);

// Whether the other ranks may wait for this activity however long it takes. A save or a load is
// watched by its own progress.
bool is_patient_work(ActivityKind kind);
// Describes a hang, in which all workers answer but none makes progress.
std::string describe_stall(const std::vector<WorkerView>& workers, Seconds timeout);

// Says what the workers are doing, with one line for each group that is at the same op. Each line
// begins with a newline.
std::string whereabouts(const std::vector<WorkerView>& workers);

}  // namespace shardwright::internal
