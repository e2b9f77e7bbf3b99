// TensorBoard's event files.
#pragma once

#include <string>

#include "launcher/run/run_status.h"

namespace shardwright::internal {

// Returns a name that sorts after those of earlier starts.
std::string event_file_name();

// The records that begin a file. TensorBoard drops what it has of `first_step` and later ones.
std::string start_events(int64_t first_step);

std::string step_event(const Metrics& metrics);

}  // namespace shardwright::internal
