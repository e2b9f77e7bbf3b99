// The hosts that a user lists.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace shardwright::internal {

struct Host {
  std::string name;  // As ssh takes it.
  int slots = 0;     // 0 if the file does not say.

  bool operator==(const Host&) const = default;
};

// Each line is `HOST`, `HOST slots=N` or `HOST:N`, and a host that is repeated adds up. Anything
// else is a ValueError that names its line.
std::vector<Host> read_hostfile(const std::filesystem::path& path);

// How many workers the hosts take, counting one for a host that gives no slots.
int slots_of(const std::vector<Host>& hosts);

// The hosts that are used, each with its number of ranks. Slots are filled in order, and the hosts
// that give none share what is left evenly. Too few slots are a ValueError.
std::vector<Host> place_ranks(const std::vector<Host>& hosts, int ranks);

// The same hosts, where each that gives no slots has its share of a job of that many ranks, or one.
std::vector<Host> with_slots(std::vector<Host> hosts, int ranks);

}  // namespace shardwright::internal
