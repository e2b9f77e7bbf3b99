// Reorders a task so that some of its calls are next to each other, and can become one.
//
// They meet in the place of the last. An instruction between them goes after that place if it
// depends on one of them, or on another that does. With * for the calls that meet:
//
//     *q = x @ wq;  r = rotate(q);  wk = cast(w);  *k = x @ wk
//     wk = cast(w);  *q = x @ wq;  *k = x @ wk;  r = rotate(q)
//
// They cannot meet if one of them depends on such an instruction. Transfers keep their order, on
// which all ranks must agree.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "parallel/plan/plan_data.h"

namespace shardwright::internal {

// The buffers that a call, or several, read and write.
struct Footprint {
  std::vector<int> reads;
  std::vector<int> writes;

  static Footprint of(const Call& call);
  void add(const Footprint& other);
  // Whether the two must keep their order.
  bool conflicts_with(const Footprint& other) const;
};

// The instructions from `first` to `last` of a task, without the calls that meet.
struct Meeting {
  size_t first = 0;
  size_t last = 0;
  std::vector<Instruction> before;
  std::vector<Instruction> after;
};

// `members` are calls that the task launches.
std::optional<Meeting> find_meeting(const PlanData& plan, const Program& program, const Task& task,
                                    const std::vector<int>& members,
                                    const std::function<Footprint(int call)>& footprint_of);

}  // namespace shardwright::internal
