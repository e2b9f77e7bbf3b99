#include "parallel/explain/tables.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>

namespace shardwright::internal {

std::string table_of(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t c = 0; c < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t c = 0; c < row.size(); ++c) text += fmt::format("{:{}}", row[c], widths[c] + 2);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

namespace {

std::string summary_of(const Transfer& transfer) {
  const std::string what =
      transfer.from_stage != transfer.to_stage
          ? fmt::format("send {}>{}", transfer.from_stage, transfer.to_stage)
          : fmt::format("{} x{}", describe(transfer.kind), block_count(transfer.group));
  return transfer.phase == Phase::kForward ? what
                                           : fmt::format("{} ({})", what, describe(transfer.phase));
}

}  // namespace

Row notices_of(const Planned& planned) {
  Row notices;
  for (const std::string& warning : planned.warnings) notices.push_back("warning: " + warning);
  for (const std::string& note : planned.notes) notices.push_back("note: " + note);
  return notices;
}

Row slow_path_lines(const std::vector<SlowPath>& paths) {
  Row lines;
  for (const SlowPath& path : paths) lines.push_back("slow path: " + path.to_string());
  return lines;
}

std::map<std::string, Row> collectives_by_name(const PlanData& data) {
  std::map<std::string, Row> by_name;
  for (const Transfer& transfer : data.transfers) {
    if (transfer.kind != TransferKind::kSlice)
      by_name[transfer.name].push_back(summary_of(transfer));
  }
  return by_name;
}

std::string without_numbers(const std::string& name) {
  Row words = absl::StrSplit(name, '.');
  for (std::string& word : words) {
    if (!word.empty() && word.find_first_not_of("0123456789") == std::string::npos) word = "*";
  }
  return fmt::to_string(fmt::join(words, "."));
}

}  // namespace shardwright::internal
