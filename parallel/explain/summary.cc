#include "parallel/explain/summary.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/units.h"
#include "core/op/op.h"
#include "parallel/cost/overhead.h"

namespace shardwright {
namespace internal {
namespace {

constexpr size_t kMostNotices = 5;

// "124.4 million"
std::string show_count(double count) {
  if (count >= 1e9) return fmt::format("{:.1f} billion", count / 1e9);
  if (count >= 1e6) return fmt::format("{:.1f} million", count / 1e6);
  return fmt::format("{:.0f}", count);
}

std::string describe_parameters(const Planned& planned) {
  double all = 0;
  double trained = 0;
  for (const Decision& decision : planned.decisions) {
    const Node& node = planned.graph->nodes[decision.node];
    if (!is_parameter(node)) continue;
    const auto count =
        static_cast<double>(element_count(planned.graph->type(node.outputs[0]).shape));
    all += count;
    if (is_trainable(node)) trained += count;
  }
  const std::string text = show_count(all) + " parameters";
  return trained == all || !planned.options.optimizer
             ? text
             : fmt::format("{}, of which {} are trained", text, show_count(trained));
}

// Users' names may hold control characters, which would add lines or command a terminal.
std::string on_one_line(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

std::string first_notices(const Planned& planned, const std::vector<SlowPath>& slow_paths) {
  Row notices = slow_path_lines(slow_paths);
  const Row others = notices_of(planned);
  notices.insert(notices.end(), others.begin(), others.end());
  std::string text;
  for (size_t i = 0; i < std::min(notices.size(), kMostNotices); ++i)
    text += on_one_line(notices[i]) + "\n";
  if (notices.size() > kMostNotices) {
    text += fmt::format("There are {} more warnings and notes, which are printed with the nodes.\n",
                        notices.size() - kMostNotices);
  }
  return text;
}

}  // namespace

PlanSummary::PlanSummary(const Plan& plan)
    : explanation(plan),
      throughput(
          throughput_of(PlanAccess::get(plan), explanation.cluster, explanation.time.total())),
      slow_paths(plan.slow_paths()),
      reserve(reserve_bytes(plan.options().device) +
              overhead_of(*PlanAccess::get(plan).data, explanation.cluster).bytes()) {
  const int64_t limit = plan.options().memory;
  const int64_t room = room_for_arena(explanation.cluster, plan.devices());
  capacity = limit > 0  ? limit + reserve
             : room > 0 ? room + reserve_bytes(plan.options().device)
                        : 0;
  const int64_t needed = plan.peak_bytes() + reserve;
  fits = capacity == 0 || needed <= capacity;
  fit_reason = fmt::format("the fullest rank needs {}, with a reserve of {} a worker, and ",
                           show_bytes(static_cast<double>(needed)),
                           show_bytes(static_cast<double>(reserve)));
  fit_reason += capacity == 0
                    ? "the cluster sets no limit"
                    : fmt::format("{} {}", limit > 0 ? "the limit allows" : "a device has",
                                  show_bytes(static_cast<double>(capacity)));
}

std::vector<Row> PlanSummary::head_rows() const {
  const Plan& plan = explanation.plan;
  const bool has_tokens = throughput.seq > 1;
  const double rate = throughput.tokens_per_s;
  return {
      {"Model", fmt::format("{}, with {}", model, describe_parameters(PlanAccess::get(plan)))},
      {"Batch", has_tokens ? fmt::format("{} x {} tokens a step", throughput.batch, throughput.seq)
                           : fmt::format("{} samples a step", throughput.batch)},
      {"Devices", fmt::format("{} {} device{} of {}, in {}", plan.devices(),
                              to_string(plan.options().device), plan.devices() == 1 ? "" : "s",
                              explanation.cluster.name, to_string(plan.options().precision))},
      {"Memory", fmt::format("It {}: {}", fits ? "fits" : "does not fit", fit_reason)},
      {"Layout", explanation.layout.to_string()},
      {"Throughput",
       fmt::format("{:.{}f} {}/s predicted, at {} a step", rate, rate < 100 ? 2 : 0,
                   has_tokens ? "tokens" : "samples", show_seconds(explanation.time.total()))},
      {"MFU", fmt::format("{:.1f}% predicted, of a {} of {}/s a device", 100 * throughput.mfu,
                          throughput.is_data_sheet_peak ? "peak" : "sustained matmul rate",
                          show_flops(throughput.peak_flops / plan.devices()))}};
}

std::string PlanSummary::to_text() const {
  std::vector<Row> head = head_rows();
  for (Row& row : head) row = {row[0] + ":", on_one_line(row[1])};
  const std::string notices = first_notices(PlanAccess::get(explanation.plan), slow_paths);
  return table_of(head) + "\n" + (notices.empty() ? "" : notices + "\n") + explanation.to_text();
}

}  // namespace internal

std::string Plan::explain() const { return internal::PlanSummary(*this).to_text(); }

std::string Plan::to_html() const { return internal::PlanSummary(*this).to_html(); }

}  // namespace shardwright
