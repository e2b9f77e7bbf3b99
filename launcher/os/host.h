// What this host, or the container that this process is in, has to give.
#pragma once

#include <cstdint>
#include <string>

namespace shardwright::internal {

std::string host_name();
// An id that is equal in all containers and namespaces that share a processor.
std::string machine_id();
int usable_cores();
int64_t usable_memory();
// The part of the usable memory that a search may fill. The rest is for the system and the
// coordinator.
inline int64_t memory_for_workers() { return usable_memory() / 8 * 7; }

// The threads of one of `siblings` workers that share this process's cores, on a machine that runs
// `on_machine` in all.
int threads_per_worker(int siblings, int on_machine);

// This process's resident memory now.
int64_t resident_bytes();
// This process's peak resident memory.
int64_t peak_resident_bytes();

}  // namespace shardwright::internal
