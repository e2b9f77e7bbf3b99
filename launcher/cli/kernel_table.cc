#include "launcher/cli/kernel_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <regex>
#include <tuple>

#include "core/base/units.h"
#include "kernels/call_cost.h"
#include "kernels/cuda/source.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/steps.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace {

constexpr size_t kNameWidth = 48;

// "blocks.3.mlp, blocks.4.mlp" gives "blocks.*.mlp".
std::string general_name(const std::string& names) {
  static const std::regex kNumber(R"((\b|_)\d+\b)");
  std::string general;
  fuse::add_name(general, std::regex_replace(names, kNumber, "$1*"));
  return general;
}

uint64_t form_of(Call call) {
  fuse::renumber_buffers(call);
  fuse::for_each_view(call, [](View& view) { view.offset %= kBufferAlignment; });
  Hash hash = fuse::hash_of(call);
  fuse::for_each_view(call, [&](View& view) { hash.add(std::span<const int64_t>(view.shape)); });
  return hash.value();
}

// A library call counts as one launch, however many kernels the library runs.
int64_t launches_of(const Call& call, DeviceKind device) {
  if (call.kind == CallKind::kTransfer) return 0;
  if (const LibraryCallEntry* entry = entry_of(call); entry != nullptr && entry->loop != nullptr)
    return entry->loop_launches(call);
  return device == DeviceKind::kCuda && has_cuda_source(call)
             ? std::ssize(cuda_source(call).launches)
             : 1;
}

}  // namespace

KernelTable::KernelTable(const PlanData& plan) {
  for (int rank = 0; rank < plan.ranks(); rank += plan.stage_ranks)
    stages_.push_back(count(plan, rank));
}

KernelTable::StageRows KernelTable::count(const PlanData& plan, int rank) {
  const Program& program = plan.program_of(rank);
  StageRows stage{.rank = rank, .row_of_call = std::vector(program.calls.size(), -1)};
  std::map<std::tuple<Phase, std::string, uint64_t>, int> numbers;
  std::vector<const Call*> samples;
  for (const Entry& entry : program.order) {
    const Task& task = program.tasks[entry.task];
    for (const Instruction& instruction : task.instructions) {
      if (task.phase == Phase::kInit || instruction.kind == Instruction::Kind::kWait) continue;
      const Call& call = program.calls[instruction.call];
      int& number = stage.row_of_call[instruction.call];
      if (number < 0) {
        const std::string name = general_name(call.name);
        number =
            numbers.try_emplace({task.phase, name, form_of(call)}, numbers.size()).first->second;
        if (number == std::ssize(stage.rows)) {
          const bool moves = call.kind == CallKind::kTransfer;
          stage.rows.push_back(
              {name, moves ? describe(transfer_of(plan, call).kind) : describe(call.kind),
               task.phase});
          samples.push_back(&call);
        }
      }
      ++stage.rows[number].calls;
    }
  }
  for (size_t number = 0; number < samples.size(); ++number) {
    Row& row = stage.rows[number];
    row.launches = row.calls * launches_of(*samples[number], plan.device);
    row.bytes = row.calls * memory_bytes(*samples[number]);
    row.flops = row.calls * matrix_flops(*samples[number]);
  }
  return stage;
}

void KernelTable::add(const StepReport& report) {
  for (StageRows& stage : stages_) {
    const std::vector<double>& call_ms = report.ranks[stage.rank].stats.call_ms;
    std::vector<double>& row_ms = stage.step_ms.emplace_back(stage.rows.size());
    for (size_t call = 0; call < stage.row_of_call.size(); ++call) {
      if (stage.row_of_call[call] >= 0) row_ms[stage.row_of_call[call]] += call_ms.at(call);
    }
  }
}

std::vector<KernelTable::Row> KernelTable::sorted(const StageRows& stage) {
  std::vector<Row> rows = stage.rows;
  for (size_t number = 0; number < rows.size() && !stage.step_ms.empty(); ++number) {
    std::vector<double> times;
    for (const std::vector<double>& step : stage.step_ms) times.push_back(step[number]);
    std::sort(times.begin(), times.end());
    rows[number].ms = times[times.size() / 2];
  }
  std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) {
    return std::tie(a.ms, a.bytes) > std::tie(b.ms, b.bytes);
  });
  return rows;
}

std::string KernelTable::line_of(const Row& row, double total_ms) const {
  const auto bytes = static_cast<double>(row.bytes);
  const auto flops = static_cast<double>(row.flops);
  std::string line =
      fmt::format("{:{}.{}} {:8} {:14} {:8} {:>10} {:>12}", row.name, kNameWidth, kNameWidth,
                  row.kind.empty() ? "" : describe(row.phase), row.kind, row.launches,
                  show_bytes(bytes), flops > 0 ? show_flops(flops) : "");
  if (row.ms > 0) {
    const double seconds = row.ms / 1000;
    line += fmt::format(" {:9.3f} {:5.1f}% {:>13}/s", row.ms, 100 * row.ms / total_ms,
                        flops > 0 ? show_flops(flops / seconds) : show_bytes(bytes / seconds));
  }
  return line.erase(line.find_last_not_of(' ') + 1) + '\n';
}

std::string KernelTable::to_text() const {
  std::string text;
  for (const StageRows& stage : stages_) {
    const std::vector<Row> rows = sorted(stage);
    Row matrices{.name = "All matmuls and attention"};
    Row others{.name = "All the rest"};
    for (const Row& row : rows) {
      Row& sum = row.flops > 0 ? matrices : others;
      sum.launches += row.launches;
      sum.bytes += row.bytes;
      sum.flops += row.flops;
      sum.ms += row.ms;
    }
    text += fmt::format("\n{:{}} {:8} {:14} {:>8} {:>10} {:>12}",
                        fmt::format("A step of rank {}", stage.rank), kNameWidth, "phase", "kind",
                        "launches", "moved", "matrix");
    text += timed() ? fmt::format(" {:>9} {:>6} {:>15}\n", "ms", "share", "achieved") : "\n";
    const double total_ms = matrices.ms + others.ms;
    for (const Row& row : rows) text += line_of(row, total_ms);
    text += line_of(matrices, total_ms) + line_of(others, total_ms);
  }
  return text;
}

std::string KernelTable::to_json() const {
  nlohmann::ordered_json rows = nlohmann::ordered_json::array();
  for (const StageRows& stage : stages_) {
    for (const Row& row : sorted(stage)) {
      rows.push_back({{"rank", stage.rank},
                      {"name", row.name},
                      {"phase", describe(row.phase)},
                      {"kind", row.kind},
                      {"calls", row.calls},
                      {"launches", row.launches},
                      {"bytes", row.bytes},
                      {"matrix_flops", row.flops}});
      if (timed()) rows.back()["ms"] = row.ms;
    }
  }
  return rows.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace shardwright::internal
