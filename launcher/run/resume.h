// Which checkpoint a run continues from, and whether it may.
#pragma once

#include <filesystem>
#include <optional>

#include "launcher/coordinator.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {

// The setting that holds `hash_floats` of the data, unless that is 0.
constexpr const char* kFloatHashSetting = "float_data_hash";

// A ValueError if the newest checkpoint that can be opened is of another model, data, batch or seed
// than `run`. Returns its state. Other settings may differ, and each that does is a warning.
std::optional<RunState> check_resumable(const std::filesystem::path& out, const PlanData& plan,
                                        const RunState& run);

// Loads the newest checkpoint that is sound, and returns its step, or nothing if there is none. It
// names each newer one and sets it aside. If all are damaged, that is an Error, and none is moved.
std::optional<int64_t> resume_newest(const std::filesystem::path& out, Coordinator& coordinator,
                                     const PlanData& plan, const RunState& run);

}  // namespace shardwright::internal
