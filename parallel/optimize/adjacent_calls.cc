#include "parallel/optimize/adjacent_calls.h"

#include <algorithm>

#include "parallel/optimize/buckets.h"

namespace shardwright::internal {

Footprint Footprint::of(const Call& call) {
  Footprint footprint;
  for (const View& view : call.inputs) footprint.reads.push_back(view.buffer);
  for (const View& view : call.outputs) footprint.writes.push_back(view.buffer);
  return footprint;
}

void Footprint::add(const Footprint& other) {
  reads.insert(reads.end(), other.reads.begin(), other.reads.end());
  writes.insert(writes.end(), other.writes.begin(), other.writes.end());
}

bool Footprint::conflicts_with(const Footprint& other) const {
  const auto meet = [](const std::vector<int>& a, const std::vector<int>& b) {
    return std::ranges::find_first_of(a, b) != a.end();
  };
  return meet(writes, other.reads) || meet(writes, other.writes) || meet(reads, other.writes);
}

std::optional<Meeting> find_meeting(const PlanData& plan, const Program& program, const Task& task,
                                    const std::vector<int>& members,
                                    const std::function<Footprint(int call)>& footprint_of) {
  const std::vector<Instruction>& all = task.instructions;
  const auto is_member = [&](const Instruction& instruction) {
    return std::ranges::find(members, instruction.call) != members.end();
  };
  Meeting meeting{.first = static_cast<size_t>(std::ranges::find_if(all, is_member) - all.begin())};
  Footprint met;
  Footprint later;
  bool transfers_follow = false;
  for (size_t i = meeting.first, left = members.size(); left > 0; meeting.last = i++) {
    const Footprint own = footprint_of(all[i].call);
    const bool follows = own.conflicts_with(met) || own.conflicts_with(later);
    const bool is_transfer = all[i].kind != Instruction::Kind::kLaunch;
    if (is_member(all[i])) {
      if (follows) return std::nullopt;
      met.add(own);
      --left;
    } else if (follows || (is_transfer && transfers_follow)) {
      // A bucket stays in one piece.
      size_t begin = meeting.before.size();
      while (is_transfer && !transfers_follow && begin > 0 &&
             meeting.before[begin - 1].kind == Instruction::Kind::kStart &&
             joins_next(plan, program.calls[meeting.before[begin - 1].call]))
        later.add(footprint_of(meeting.before[--begin].call));
      meeting.after.insert(meeting.after.end(),
                           meeting.before.begin() + static_cast<int64_t>(begin),
                           meeting.before.end());
      meeting.before.resize(begin);
      meeting.after.push_back(all[i]);
      later.add(own);
      transfers_follow |= is_transfer;
    } else {
      meeting.before.push_back(all[i]);
    }
  }
  return meeting;
}

}  // namespace shardwright::internal
