#include "kernels/fuse/steps.h"

#include <algorithm>

namespace shardwright::internal::fuse {

std::vector<int> writers(const Steps& steps) {
  std::vector<int> result(steps.buffers.size(), -1);
  for (int step = 0; step < steps.list.size(); ++step) {
    for (const View& view : steps.list[step].call.outputs) result[view.buffer] = step;
  }
  return result;
}

std::vector<int> read_counts(const Steps& steps) {
  std::vector<int> counts(steps.buffers.size());
  for (const Step& step : steps.list) {
    for (const View& view : step.call.inputs) ++counts[view.buffer];
  }
  return counts;
}

std::vector<int> library_calls_before(const Steps& steps) {
  std::vector<int> result;
  int calls_before = 0;
  for (const Step& step : steps.list)
    result.push_back(step.generated() ? calls_before : calls_before++);
  return result;
}

void add_name(std::string& names, const std::string& more) {
  constexpr size_t kLongEnough = 100;
  const std::string comma = ", ";
  for (size_t begin = 0; begin < more.size() && names.size() < kLongEnough;) {
    const std::string name = more.substr(begin, more.find(comma, begin) - begin);
    if ((comma + names + comma).find(comma + name + comma) == std::string::npos) {
      names += names.empty() ? name : comma + name;
    }
    begin += name.size() + comma.size();
  }
}

void drop_unused(Steps& steps) {
  std::vector<bool> needed = steps.live_out;
  auto live = steps.list.rbegin();
  for (auto step = steps.list.rbegin(); step != steps.list.rend(); ++step) {
    const Call& call = step->call;
    const bool writes_needed = std::any_of(call.outputs.begin(), call.outputs.end(),
                                           [&](const View& view) { return needed[view.buffer]; });
    if (!writes_needed && call.kind != CallKind::kTransfer) continue;
    for (const View& view : call.inputs) needed[view.buffer] = true;
    if (live != step) *live = std::move(*step);
    ++live;
  }
  steps.list.erase(steps.list.begin(), live.base());
}

}  // namespace shardwright::internal::fuse
