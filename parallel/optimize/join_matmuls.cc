#include "parallel/optimize/join_matmuls.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/fuse/steps.h"
#include "kernels/library/skip.h"
#include "parallel/memory/joined_buffers.h"
#include "parallel/optimize/adjacent_calls.h"

namespace shardwright::internal {
namespace {

// Joining keeps the operands of the first matmul in memory until the last. So only a few are
// joined, which lie within this many instructions of each other.
constexpr size_t kMostJoined = 8;
constexpr size_t kFurthestJoined = 32;
// Joining saves passes over the shared operand. Beside a matrix this many times as large, that is
// less than it may cost, as a part of a joined buffer is less often overwritten in place.
constexpr int64_t kMostLopsided = 32;

// The operands of c = a @ b + bias.
enum GemmOperand : uint8_t { kGemmA, kGemmB, kGemmBias, kGemmC };

template <typename AnyCall>
auto& gemm_operand(AnyCall& call, GemmOperand operand) {
  return operand == kGemmC ? call.outputs[0] : call.inputs[operand];
}

// One way to join: the operand that all share, and the dimension along which each other one grows.
struct JoinAxis {
  GemmOperand shared;
  GemmOperand weight;  // Or, for a weight's gradient, the gradient of the layer's result.
  size_t weight_dim;
  GemmOperand other;
  size_t other_dim;
};

constexpr JoinAxis kJoinColumns{kGemmA, kGemmB, 2, kGemmC, 2};
constexpr JoinAxis kJoinRows{kGemmB, kGemmA, 1, kGemmC, 1};
constexpr JoinAxis kJoinSums{kGemmC, kGemmB, 1, kGemmA, 2};

struct MatmulJoin {
  const JoinAxis* axis;
  std::vector<int> members;  // In the order in which their operands lie.
  bool as_batch = false;
};

class MatmulJoiner {
 public:
  MatmulJoiner(const PlanData& plan, const Stage& stage, const Target& target,
               bool borrows_parameters, Program& program)
      : plan_(plan), program_(program), buffers_(stage, target, borrows_parameters, program) {
    find_weights();
  }

  // The forward pass places the weights, the input's gradient places the results' gradients in the
  // same order, and the weights' gradients follow those.
  void run() {
    join_all(kJoinColumns, /*of_gradients=*/false);
    join_all(kJoinRows, /*of_gradients=*/false);
    join_all(kJoinSums, /*of_gradients=*/false);
    join_all(kJoinColumns, /*of_gradients=*/true);
    join_all(kJoinRows, /*of_gradients=*/true);
    if (joins_.empty()) return;
    buffers_.finish();
    for (const auto& [call, join] : joins_) merge(call, join);
    drop_unlaunched_calls();
  }

 private:
  const View& operand(int call, GemmOperand which) const {
    return gemm_operand(program_.calls[call], which);
  }

  std::vector<View> operands(const std::vector<int>& calls, GemmOperand which) const {
    std::vector<View> views;
    views.reserve(calls.size());
    for (int call : calls) views.push_back(operand(call, which));
    return views;
  }

  bool has_bias(int call) const { return program_.calls[call].inputs.size() > kGemmBias; }
  bool accumulates(int call) const { return has_flag(program_.calls[call], "accumulate"); }

  // A weight here is a parameter, or what is cast, gathered or otherwise made from parameters.
  void find_weights() {
    is_weight_.resize(program_.buffers.size());
    for (int buffer : program_.port_buffers)
      is_weight_[buffer] = buffers_.term_of(buffer).port == PortKind::kParameter;
    for (const Call& call : program_.calls) {
      if (call.inputs.empty() ||
          !std::ranges::all_of(call.inputs, [&](const View& view) { return is_weight(view); }))
        continue;
      for (const View& view : call.outputs) is_weight_[view.buffer] = true;
    }
  }

  bool is_weight(const View& view) const {
    return view.buffer < std::ssize(is_weight_) && is_weight_[view.buffer];
  }

  // Whether a result of the backward pass goes to the optimizer or to other ranks.
  bool leaves_backward_pass(int buffer) const {
    return program_.tasks[buffers_.term_of(buffer).last_task].phase > Phase::kBackward ||
           std::ranges::any_of(buffers_.calls_of(buffer), [&](int call) {
             return program_.calls[call].kind == CallKind::kTransfer;
           });
  }

  bool is_candidate(int id, Phase phase, const JoinAxis& axis, bool of_gradients) const {
    const Call& call = program_.calls[id];
    if (call.kind != CallKind::kMatMul || joins_.contains(id)) return false;
    const Shape& shape = call.outputs[0].shape;
    if (shape[0] != 1 || shape[1] == 1 || shape[2] == 1 || call.inputs[0].shape[2] == 1 ||
        (has_bias(id) && &axis != &kJoinColumns) || is_weight(operand(id, axis.shared)))
      return false;
    const View& weight = operand(id, axis.weight);
    if (element_count(operand(id, of_gradients ? axis.weight : axis.other).shape) >
        kMostLopsided * element_count(operand(id, axis.shared).shape))
      return false;
    // Joining a sum reorders it. A forward one stays, so that it rounds as a recomputed one does.
    if (&axis == &kJoinSums &&
        (phase != Phase::kBackward ||
         !(buffers_.place_of(weight) || buffers_.term_of(weight.buffer).is_within_task())))
      return false;
    if (is_weight(weight)) return !of_gradients;
    return of_gradients && phase == Phase::kBackward &&
           leaves_backward_pass(call.outputs[0].buffer);
  }

  // Frozen weights and trained ones live differently, so adapters are joined only to each other.
  bool go_together(int a, int b, const JoinAxis& axis, bool of_gradients) const {
    const GemmOperand lasting = of_gradients ? kGemmC : axis.weight;
    return operand(a, axis.shared) == operand(b, axis.shared) &&
           buffers_.term_of(operand(a, lasting).buffer) ==
               buffers_.term_of(operand(b, lasting).buffer) &&
           operand(a, axis.other).dtype == operand(b, axis.other).dtype &&
           has_bias(a) == has_bias(b) && (&axis == &kJoinSums || accumulates(a) == accumulates(b));
  }

  // No group reaches across another library's call, such as attention, or holds a launch that may
  // be skipped.
  std::vector<std::vector<int>> groups_in(const Task& task, const JoinAxis& axis,
                                          bool of_gradients) const {
    std::vector<std::vector<int>> groups;
    std::map<size_t, size_t> open;  // From the place of a group's last member to its number.
    int64_t skipped = 0;
    for (size_t at = 0; at < task.instructions.size(); ++at) {
      if (task.instructions[at].kind != Instruction::Kind::kLaunch || skipped-- > 0) continue;
      const int id = task.instructions[at].call;
      const Call& call = program_.calls[id];
      if (call.kind == kSkipCall) skipped = Skip::of(call).launches;
      if (call.kind == CallKind::kGenerated || call.kind == CallKind::kCopy) continue;
      if (call.kind != CallKind::kMatMul) open.clear();
      if (!is_candidate(id, task.phase, axis, of_gradients)) continue;
      open.erase(open.begin(), open.lower_bound(at - std::min(at, kFurthestJoined)));
      const auto own = std::ranges::find_if(open, [&](const auto& entry) {
        const std::vector<int>& group = groups[entry.second];
        return group.size() < kMostJoined && go_together(group[0], id, axis, of_gradients);
      });
      const size_t number = own == open.end() ? groups.size() : open.extract(own).mapped();
      if (number == groups.size()) groups.emplace_back();
      groups[number].push_back(id);
      open[at] = number;
    }
    return groups;
  }

  void join_all(const JoinAxis& axis, bool of_gradients) {
    for (int task = 0; task < std::ssize(program_.tasks); ++task) {
      for (std::vector<int>& group : groups_in(program_.tasks[task], axis, of_gradients)) {
        if (group.size() < 2) continue;
        // Recomputation changes the order of calls and the lives of results. Neither may decide how
        // the input's gradient is summed, so weights go by name, and are placed in any case.
        std::ranges::stable_sort(group, {}, [&](int call) {
          return std::pair(buffers_.place_of(operand(call, axis.weight)),
                           std::string_view(program_.calls[call].name));
        });
        if (!of_gradients && &axis != &kJoinSums) place_weights(group, axis);
        if (try_join(task, {&axis, group})) continue;
        const std::vector<int> alike = of_commonest_size(group, axis);
        if (alike.size() < 2 || (alike != group && try_join(task, {&axis, alike}))) continue;
        if (&axis != &kJoinSums && !has_bias(alike[0]))
          try_join(task, {&axis, alike, /*as_batch=*/true});
      }
    }
  }

  void place_weights(const std::vector<int>& group, const JoinAxis& axis) {
    if (!buffers_.join_along(operands(group, axis.weight), axis.weight_dim)) buffers_.roll_back();
    buffers_.commit();
  }

  std::vector<int> of_commonest_size(const std::vector<int>& group, const JoinAxis& axis) const {
    std::map<int64_t, std::vector<int>> by_size;
    for (int call : group)
      by_size[operand(call, axis.weight).shape[axis.weight_dim]].push_back(call);
    return std::ranges::max_element(by_size, {},
                                    [](const auto& entry) { return entry.second.size(); })
        ->second;
  }

  Footprint footprint_of(int call) const {
    const auto join = joins_.find(call);
    if (join == joins_.end()) return Footprint::of(program_.calls[call]);
    Footprint all;
    for (int member : join->second.members) all.add(Footprint::of(program_.calls[member]));
    return all;
  }

  // Whether a call does nothing but add to `sum`, or begin it.
  bool is_term_of(const View& sum, int call) const {
    const auto join = joins_.find(call);
    return program_.calls[call].kind == CallKind::kMatMul && operand(call, kGemmC) == sum &&
           (join == joins_.end() || join->second.axis == &kJoinSums);
  }

  // The terms of one sum may be added in any order, so their writes to it do not conflict.
  std::optional<Meeting> meeting_of(const Task& task, const MatmulJoin& join) const {
    const bool sums = join.axis == &kJoinSums;
    const View& sum = operand(join.members[0], kGemmC);
    std::optional<Meeting> meeting = find_meeting(plan_, program_, task, join.members, [&](int id) {
      Footprint footprint = footprint_of(id);
      if (sums && is_term_of(sum, id)) footprint.writes.clear();
      return footprint;
    });
    if (!meeting || !sums) return meeting;
    for (size_t at = meeting->first; at <= meeting->last; ++at) {
      const int id = task.instructions[at].call;
      const bool is_term = is_term_of(sum, id) && (at == meeting->first || accumulates(id));
      if (!is_term && footprint_of(id).conflicts_with({.writes = {sum.buffer}}))
        return std::nullopt;
    }
    return meeting;
  }

  // The term that now comes first takes over from the one that did.
  void reorder_terms(const Task& task, const Meeting& meeting, int joined) {
    const bool adds = accumulates(task.instructions[meeting.first].call);
    const auto earlier = std::ranges::find_if(meeting.before, [&](const Instruction& instruction) {
      return is_term_of(operand(joined, kGemmC), instruction.call);
    });
    program_.calls[joined].attrs["accumulate"] = true;
    const int first = earlier == meeting.before.end() ? joined : earlier->call;
    program_.calls[first].attrs["accumulate"] = adds;
  }

  // The results that a joined matmul should write. If only some are needed after the task, as V is
  // and Q and K before their rotation are not, those go to temporaries and are copied out. That
  // must move no more than the reads of the shared operand that joining saves.
  std::vector<View> results_of(int task, const MatmulJoin& join) {
    std::vector<View> results = operands(join.members, kGemmC);
    const auto is_brief = [&](const View& view) {
      return buffers_.term_of(view.buffer).is_within_task();
    };
    const auto brief = std::ranges::find_if(results, is_brief);
    if (brief == results.end() || join.as_batch || accumulates(join.members[0])) return results;
    const auto bytes = [](const View& view) { return TensorType{view.dtype, view.shape}.bytes(); };
    int64_t gain = (std::ssize(results) - 1) * bytes(operand(join.members[0], join.axis->shared));
    for (const View& result : results) gain -= is_brief(result) ? 0 : 2 * bytes(result);
    const bool per_micro_batch = buffers_.term_of(brief->buffer).per_micro_batch;
    for (View& result : results) {
      if (gain >= 0 && !is_brief(result))
        result = buffers_.add_temporary(result, task, per_micro_batch);
    }
    return results;
  }

  bool place_operands(const MatmulJoin& join, const std::vector<View>& others) {
    const auto& [axis, members, as_batch] = join;
    const std::vector<View> weights = operands(members, axis->weight);
    if (as_batch) return buffers_.join_as_batch(weights) && buffers_.join_as_batch(others);
    return buffers_.join_along(weights, axis->weight_dim) &&
           buffers_.join_along(others, axis->other_dim) &&
           (!has_bias(members[0]) || buffers_.join_along(operands(members, kGemmBias), 0));
  }

  bool try_join(int task, MatmulJoin join) {
    const std::optional<Meeting> meeting = meeting_of(program_.tasks[task], join);
    if (!meeting) return false;
    const bool sums = join.axis == &kJoinSums;
    const std::vector<View> others = sums ? operands(join.members, kGemmA) : results_of(task, join);
    if (!place_operands(join, others)) {
      buffers_.roll_back();
      return false;
    }
    buffers_.commit();

    const int joined = join.members[0];
    if (sums) reorder_terms(program_.tasks[task], *meeting, joined);
    std::vector<Instruction> order = meeting->before;
    order.push_back({Instruction::Kind::kLaunch, joined});
    for (size_t k = 0; !sums && k < others.size(); ++k) {
      if (others[k] != operand(join.members[k], kGemmC))
        order.push_back({Instruction::Kind::kLaunch, add_copy(join.members[k], others[k])});
    }
    order.insert(order.end(), meeting->after.begin(), meeting->after.end());
    std::vector<Instruction>& all = program_.tasks[task].instructions;
    const auto at = [&](size_t place) { return all.begin() + static_cast<int64_t>(place); };
    all.insert(all.erase(at(meeting->first), at(meeting->last + 1)), order.begin(), order.end());
    joins_.emplace(joined, std::move(join));
    return true;
  }

  // Has a matmul write `temporary`, and returns the new call that copies that to its result.
  int add_copy(int matmul, const View& temporary) {
    Call& call = program_.calls[matmul];
    Call copy{.kind = CallKind::kCopy,
              .name = call.name,
              .inputs = {temporary},
              .outputs = {std::exchange(call.outputs[0], temporary)}};
    program_.calls.push_back(std::move(copy));
    program_.workspaces.push_back(-1);
    return static_cast<int>(program_.calls.size()) - 1;
  }

  // Widens the first member's operands, which have been relocated, to cover all the members'.
  void merge(int joined, const MatmulJoin& join) {
    const auto& [axis, members, as_batch] = join;
    Call& call = program_.calls[joined];
    const auto widen = [&, &calls = members, batches = as_batch](GemmOperand which, size_t dim) {
      const std::vector<View> parts = operands(calls, which);
      View& view = gemm_operand(call, which);
      if (batches) view.strides[0] = parts[1].offset - parts[0].offset;
      if (batches) dim = 0;
      for (size_t k = 1; k < parts.size(); ++k) view.shape[dim] += parts[k].shape[dim];
    };
    widen(axis->weight, axis->weight_dim);
    widen(axis->other, axis->other_dim);
    if (has_bias(joined)) widen(kGemmBias, 0);
    if (as_batch) {
      View& shared = gemm_operand(call, axis->shared);
      shared.shape[0] = std::ssize(members);
      shared.strides[0] = 0;
    }
    for (size_t k = 1; k < members.size(); ++k)
      fuse::add_name(call.name, program_.calls[members[k]].name);
  }

  // The calls that are left are numbered in the order in which they run.
  void drop_unlaunched_calls() {
    std::vector<Call> calls = std::exchange(program_.calls, {});
    const std::vector<int> workspaces = std::exchange(program_.workspaces, {});
    program_.calls.reserve(calls.size());
    std::vector<int> numbers(calls.size(), -1);
    for (Task& task : program_.tasks) {
      for (Instruction& instruction : task.instructions) {
        int& number = numbers[instruction.call];
        if (number < 0) {
          number = static_cast<int>(program_.calls.size());
          program_.calls.push_back(std::move(calls[instruction.call]));
          program_.workspaces.push_back(workspaces[instruction.call]);
        }
        instruction.call = number;
      }
    }
  }

  const PlanData& plan_;
  Program& program_;
  JoinedBuffers buffers_;
  std::vector<bool> is_weight_;      // For each buffer.
  std::map<int, MatmulJoin> joins_;  // By the first member, which is launched for them all.
};

}  // namespace

void join_matmuls(const PlanData& plan, const Stage& stage, const Target& target,
                  bool borrows_parameters, Program& program) {
  MatmulJoiner(plan, stage, target, borrows_parameters, program).run();
}

}  // namespace shardwright::internal
