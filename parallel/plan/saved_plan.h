// A plan's choices in a file. The format is proto/choices.proto.
#pragma once

#include "parallel/planned.h"

namespace shardwright::internal {

// The flags from which the command built a plan's graph. `model` is empty if it did not.
struct ModelFlags {
  std::string model;
  int64_t global_batch = 0;
  int64_t seq = 0;
  std::string loss;
};

void save_plan(const Plan& plan, const std::filesystem::path& path, const ModelFlags& flags);

// What a file fixes. Anything wrong with it is a ValueError that names it.
struct SavedChoices {
  ModelFlags flags;
  PlanOptions options;
};
SavedChoices read_choices(const std::filesystem::path& path, PlanOptions options);

// `request` with the file's marks in place of its own, and with the file's choices.
Plan plan_as_saved(const std::filesystem::path& path, Planned request);

}  // namespace shardwright::internal
