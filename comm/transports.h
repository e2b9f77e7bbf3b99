// Communicators between processes.
#pragma once

#include <memory>
#include <string>

#include "comm/communicator.h"
#include "core/device/device.h"

namespace shardwright::internal {

// Bounds the scratch memory that MPI takes for a reduction, and keeps its counts within an int.
constexpr int64_t kMpiChunkBytes = int64_t{2} << 20;

// Initialises MPI, once, in a process that mpirun started. Operands are in host memory, and travel
// in pieces of at most `chunk_bytes`. Once `abort` returns, or a wait throws, this process no
// longer touches them.
//
// Destruction finalises MPI if every rank gets there within ten seconds. After an abort, an error
// or during unwinding it returns at once instead, and mpirun ends the job when this process exits.
std::unique_ptr<Communicator> make_mpi_communicator(int64_t chunk_bytes = kMpiChunkBytes);

// These return versions such as "Open MPI v4.1.4" and "2.28.9", and initialise neither library.
std::string mpi_version();
std::string nccl_version();

// Returns the bytes of a new ncclUniqueId. Call it in rank 0's process, which then serves the
// rendezvous, and give the bytes to every rank.
std::string make_nccl_id();

// Returns without waiting for the other ranks, so that `abort` can interrupt `connect`. `device` is
// a CUDA device that outlives the communicator; its waits throw after an abort or a network error.
std::unique_ptr<Communicator> make_nccl_communicator(const std::string& id, int rank, int size,
                                                     Device& device);

}  // namespace shardwright::internal
