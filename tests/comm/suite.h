// What every transport must do. Each rank runs each case, which throws on a wrong result.
#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"
#include "core/device/device.h"

namespace shardwright::internal {

struct CommCase {
  std::string name;
  void (*run)(Communicator& communicator, Device& device);
};

// Group 0 is the whole job, 1 the ranks of one parity, 2 the blocks of three, and 3 each alone.
void connect_for_suite(Communicator& communicator);

const std::vector<CommCase>& comm_cases();

}  // namespace shardwright::internal
