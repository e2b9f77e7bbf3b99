// What `doctor` has learnt of a job's hosts, and which of them is the odd one out.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/cli/live_run.h"

namespace shardwright::internal {

struct HostFindings {
  std::string name;
  std::vector<int> ranks = {};
  std::map<std::string, std::string> facts = {};
  // Bus bandwidths in bytes a second, or 0. A bad host is slow with every partner, and a good one
  // only with it, so a host has the best of its pairs.
  double within = 0;
  double with_others = 0;
  std::vector<std::string> problems = {};
};

struct Findings {
  std::vector<HostFindings> hosts;
  double all_reduce = 0;  // The bus bandwidth of an all-reduce over all the ranks.
  std::string failure;    // The error that ended the examination early, if any.

  bool is_sound() const;
};

// Adds a problem to each host that has an unusable fact, another fact than most hosts, or under
// half their bandwidth.
void find_odd_hosts(std::vector<HostFindings>& hosts);

Json as_json(const Findings& findings);
std::string as_text(const Findings& findings);

}  // namespace shardwright::internal
