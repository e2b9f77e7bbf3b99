// The registered libraries, and what this host can run of them.
#pragma once

#include <string>
#include <vector>

namespace shardwright {

struct ExpansionStatus {
  std::string library;
  std::string node;
  std::string expansion;
  std::vector<std::string> environments;
  std::string why_not;  // Empty if it can run here, on the nodes that its `check_op` accepts.
};

std::vector<ExpansionStatus> list_expansions();

}  // namespace shardwright
