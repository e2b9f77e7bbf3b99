// What a run's checkpoints record of how it trains, and how a resume is compared with that.
#pragma once

#include <optional>
#include <string_view>

#include "parallel/plan.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

// Settings whose names begin so are kept for the command's next start, and are never compared. They
// say where the files are and how the job is spread, which does not change what it computes.
constexpr std::string_view kUncomparedPrefix = "command.";

// What a checkpoint records of a plan before its first step: the seed, the model's provenance, the
// batch, the precision, the dropout, and the optimizer with its schedule, groups and clipping.
RunState initial_state(const Plan& plan);

// Throws a ValueError if `ours` is of another model, or would lose the place in the data by another
// batch, sequence length or seed. It prints a warning for each other setting that has changed. Only
// what both sides record is compared.
void check_settings(const RunState& stored, const RunState& ours);

// The optimizer that the settings record, if any.
std::optional<optim::Optimizer> stored_optimizer(const Attrs& settings);

// Whether `shardwright train` saved it, and not a program.
bool is_from_command(const RunState& state);

// The value of that name, if there is one of this type.
template <typename Value>
std::optional<Value> find_setting(const Attrs& attrs, std::string_view name) {
  const auto found = attrs.find(name);
  if (found == attrs.end() || !std::holds_alternative<Value>(found->second)) return std::nullopt;
  return std::get<Value>(found->second);
}

}  // namespace shardwright::internal
