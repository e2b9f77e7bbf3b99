// Which checkpoint a run continues from, and whether it may.
#pragma once

#include <filesystem>
#include <optional>

#include "launcher/coordinator.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {

// The setting that holds `hash_floats` of the data, unless that is 0.
constexpr const char* kFloatHashSetting = "float_data_hash";

// The state of the newest checkpoint that can be opened. A ValueError if that is of another model,
// data, batch or seed than `run`, or is past `steps` where that is not 0.
std::optional<RunState> check_resumable(const std::filesystem::path& out, const PlanData& plan,
                                        const RunState& run, int64_t steps);

// Of each other setting that differs.
void warn_of_changes(const RunState& stored, const RunState& run);

// Loads the newest checkpoint that is sound, and returns its step, or nothing if there is none. It
// names each newer one and sets it aside. If all are damaged, that is an Error, and none is moved.
std::optional<int64_t> resume_newest(const std::filesystem::path& out, Coordinator& coordinator,
                                     const PlanData& plan, const RunState& run);

}  // namespace shardwright::internal
