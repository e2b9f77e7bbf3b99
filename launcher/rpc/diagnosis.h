// What the heartbeats say of a job's workers, in words.
#pragma once

#include <string>
#include <vector>

#include "launcher/rpc/endpoint.h"
#include "runtime/activity.h"

namespace shardwright::internal {

// A worker as its coordinator last heard of it.
struct WorkerView {
  WorkerInfo info;
  Sight sight = {};
  bool writing_checkpoint = false;
  int64_t resident_bytes = 0;
  Seconds silence = {};
};

// "rank 1 (pid 77 on node)"
std::string describe(const WorkerInfo& worker);
// "rank 3", "ranks 0-2, 5"
std::string describe_ranks(const std::vector<int>& ascending);

std::string describe_death(const WorkerInfo& worker);
std::string describe_silence(const std::vector<WorkerInfo>& silent, Seconds timeout);

// Whether that is work that ends by itself, however long it takes.
bool is_patient_work(Doing doing);
// Of workers that all answer, and none of which has got anywhere.
std::string describe_stall(const std::vector<WorkerView>& workers, Seconds timeout);

// A line for each place where some of them are, each after a newline.
std::string whereabouts(const std::vector<WorkerView>& workers);

}  // namespace shardwright::internal
