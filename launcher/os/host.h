// What this host, or the container that this process is in, has to give.
#pragma once

#include <cstdint>
#include <string>

namespace shardwright::internal {

std::string host_name();
// The same for all containers and namespaces that share a processor.
std::string machine_id();
int usable_cores();
int64_t usable_memory();
// What a search may fill of that, which leaves room for the system and the coordinator.
inline int64_t memory_for_workers() { return usable_memory() / 8 * 7; }

// The threads of one of `siblings` workers that share this process's cores, on a machine that runs
// `on_machine` in all.
int threads_per_worker(int siblings, int on_machine);

// What this process holds now.
int64_t resident_bytes();
// The most that this process has held at once.
int64_t peak_resident_bytes();

}  // namespace shardwright::internal
