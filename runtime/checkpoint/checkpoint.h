// Distributed checkpoints: named tensors in shards, which any layout can write and any other can
// read, resharding them as it loads.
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
  int64_t step = 0;  // The last step that was completed.
  uint64_t seed = 0;
  Attrs model;     // What builds the model again.
  Attrs settings;  // The rest of the job: optimizer, schedule, precision, batch.
  int64_t samples_seen = 0;
  uint64_t data_hash = 0;  // The hash that TokenData::validate returns.
  int64_t updates = 0;     // The count of optimizer updates. A skipped step makes none.
  bool is_timed = false;   // Whether the timer caused the save. Such a one is soon pruned.
  Attrs data;              // What tells whether the data has changed.

  bool operator==(const RunState&) const = default;
};

// Returns a path such as "<out>/checkpoints/step-00000100".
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

// Writes this rank's share of an executor's parameters and optimizer state.
inline void save_rank(const std::filesystem::path& folder, int rank, Executor& executor,
                      const PortNames& untrained = {}) {
  save_rank(
      folder, rank, [&](const std::function<void(Piece)>& take) { executor.read_share(take); },
      untrained);
}

// Writes the manifest, atomically. It is an Error, and commits nothing, unless all `ranks` have
// saved and their pieces hold each element of each tensor once.
void commit_checkpoint(const std::filesystem::path& folder, int ranks, const RunState& state);

// The error for a checkpoint that a later release wrote, and that is not damaged.
class LaterFormat : public ValueError {
 public:
  using ValueError::ValueError;
};

// A committed checkpoint, used from one thread at a time. Damage is a ValueError that names the
// file. A failure to read that may pass, such as EIO or EACCES, is a plain Error.
class Checkpoint {
 public:
  // Reads only the root of the index. If the checkpoint has no index, it reads the whole manifest.
  explicit Checkpoint(const std::filesystem::path& folder);
  ~Checkpoint();

  const RunState& state() const;
  // The types of the unsharded tensors. Optimizer state is named "<parameter>:<moment>".
  const std::map<std::string, TensorType, std::less<>>& tensors() const;

  // The name of a tensor that was not finite when it was saved, or "". Version 1 does not say.
  const std::string& not_finite() const;
  // From now on, to read or verify a value that is not finite is a ValueError.
  void require_finite(PortNames untrained);

  // Reads, and checks, only the byte ranges of the files that hold the box.
  Array read(const std::string& name, const Box& box);
  // Returns a reader for Executor::write. This object must outlive the reader.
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
