// Checkpoints: named tensors in pieces, which any layout can write and any other can read.
//
// Every rank calls `save_rank` on one folder, and then one process calls `commit_checkpoint`. The
// folder is a checkpoint from the moment that its manifest is there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "core/base/error.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

constexpr int kCheckpointFormatVersion = 2;

// The attribute of a model that holds its graph's provenance.
constexpr const char* kProvenance = "provenance";

// What resuming or exporting needs beside the tensors.
struct RunState {
  int64_t step = 0;  // The last one done.
  uint64_t seed = 0;
  Attrs model;     // What builds the model again.
  Attrs settings;  // The rest of the job: optimizer, schedule, precision, batch.
  int64_t samples_seen = 0;
  uint64_t data_hash = 0;  // From TokenData::validate.
  int64_t updates = 0;     // How many the optimizer has made. A skipped step makes none.
  bool is_timed = false;   // Saved only because time had passed, so it is soon removed.
  Attrs data;              // What tells whether the data has changed.

  bool operator==(const RunState&) const = default;
};

// "<out>/checkpoints/step-00000100"
std::filesystem::path checkpoint_folder(const std::filesystem::path& out, int64_t step);

// The parameters that get no gradient: buffers and frozen weights. They may be infinite on purpose,
// as a mask or a running maximum is. A state is finite if no other tensor has an infinity, and no
// tensor at all has a NaN.
PortNames untrained_names(const PlanData& plan);

// Calls its argument with each piece in turn.
using PieceSource = std::function<void(const std::function<void(Piece)>&)>;

// Writes one rank's pieces, holding one at a time, and returns once they are on the disk. It makes
// the folder, and refuses one that is already committed.
void save_rank(const std::filesystem::path& folder, int rank, const PieceSource& pieces,
               const PortNames& untrained = {});

// The same for an executor's parameters and optimizer state.
inline void save_rank(const std::filesystem::path& folder, int rank, Executor& executor,
                      const PortNames& untrained = {}) {
  save_rank(
      folder, rank, [&](const std::function<void(Piece)>& take) { executor.read_share(take); },
      untrained);
}

// Writes the manifest, atomically. It is an Error, and commits nothing, unless all `ranks` have
// saved and their pieces hold each element of each tensor once.
void commit_checkpoint(const std::filesystem::path& folder, int ranks, const RunState& state);

// A checkpoint that a later release wrote. It is not damaged.
class LaterFormat : public ValueError {
 public:
  using ValueError::ValueError;
};

// A committed checkpoint, used from one thread at a time. Damage is a ValueError that names the
// file. A failure to read that may pass, such as EIO or EACCES, is a plain Error.
class Checkpoint {
 public:
  // Reads only the root of the index. One that has no index has its whole manifest read.
  explicit Checkpoint(const std::filesystem::path& folder);
  ~Checkpoint();

  const RunState& state() const;
  // The whole tensors. The optimizer's are named "<parameter>:<moment>".
  const std::map<std::string, TensorType, std::less<>>& tensors() const;

  // The name of a tensor that was not finite when it was saved, or "". Version 1 does not say.
  const std::string& not_finite() const;
  // From now on, to read or verify a value that is not finite is a ValueError.
  void require_finite(PortNames untrained);

  // Reads, and checks, only the stretches of the files that hold the box.
  Array read(const std::string& name, const Box& box);
  // For Executor::write. This object outlives it.
  Reader reader();

  // Checks every byte of the manifest, which `read` has no need of.
  void verify_manifest() const;
  // Checks every byte of the manifest, the index, and the ranks' files whose names are `chosen`.
  void verify(const std::function<bool(const std::string&)>& chosen = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwright::internal
