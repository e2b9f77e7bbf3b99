// A rank's log: its own notes, each after the time, and whatever else its process prints.
#pragma once

#include <filesystem>
#include <ios>
#include <string>
#include <string_view>

namespace shardwright::internal {

// "<directory>/rank-3.log"
std::filesystem::path rank_log(const std::filesystem::path& directory, int rank);

// Sends this process's output to the file, and makes a fatal signal's name its last line.
void open_log(const std::filesystem::path& log);

void note(std::string_view text);

// The end of a log, without blank lines and rules. Empty if it cannot be read. Nothing in it comes
// before byte `from`.
std::string tail_of(const std::filesystem::path& log, std::streamoff from = 0);

// Returns the log's last line, unless that is only a note or a warning.
std::string last_error_in(const std::filesystem::path& log);

}  // namespace shardwright::internal
