// A plan's slow paths. Some are nodes that a pass has recorded, and the rest show in the plan's
// calls. Each is priced by the cost model, and equal ones are grouped.
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "core/base/units.h"
#include "core/op/op.h"
#include "kernels/fuse/call_memo.h"
#include "kernels/library/matmul.h"
#include "parallel/cost/timing.h"
#include "parallel/explain/explanation.h"

namespace shardwright {
namespace internal {
namespace {

// Some nodes are slow or large for their size, but too small a share of the plan to matter.
constexpr double kLeastShare = 0.001;

std::vector<std::string> nodes_of(const Call& call) { return absl::StrSplit(call.name, ", "); }

class SlowPathFinder {
 public:
  explicit SlowPathFinder(const Planned& planned)
      : planned_(planned),
        data_(*planned.data),
        target_(target_of(planned.options)),
        timing_(cluster_of(planned.options), data_.ranks(), data_.stage_ranks) {}

  std::vector<SlowPath> run() {
    if (planned_.slow_nodes.empty() && !target_.libraries_take_halves) return {};
    for (const Node& node : planned_.graph->nodes)
      locations_.try_emplace(node.origin.name, node.origin.location);
    for (const SlowNode& slow : planned_.slow_nodes) {
      recorded_.try_emplace(slow.node);
      if (slow.kind == "blockwise_attention") blockwise_.insert(slow.node);
    }
    // As in the simulator, a stage's first rank stands for it, and times are means over stages.
    for (int stage = 0; stage < std::ssize(data_.stages); ++stage) {
      const Program& program = data_.program_of(stage * data_.stage_ranks);
      std::vector<double> runs(program.tasks.size());
      for (const Entry& entry : program.order) runs[entry.task] += 1 / stages();
      for (size_t task = 0; task < runs.size(); ++task) {
        if (program.tasks[task].phase == Phase::kInit) continue;
        for (const Instruction& instruction : program.tasks[task].instructions) {
          if (instruction.kind == Instruction::Kind::kLaunch)
            add_call(program.calls[instruction.call], runs[task]);
        }
      }
    }
    for (const SlowNode& slow : planned_.slow_nodes) add_recorded(slow);
    if (is_mixed() && planned_.options.optimizer) add_frozen_weights();
    return sorted_paths();
  }

 private:
  struct Group {
    SlowPath path;
    std::set<std::string> nodes;
    bool may_be_negligible = false;
  };

  double stages() const { return static_cast<double>(data_.stages.size()); }

  std::string location_of(const std::string& node) const {
    const auto found = locations_.find(node);
    const std::string text = found == locations_.end() ? "" : describe(found->second);
    return text.substr(0, text.rfind(": "));
  }

  // Nodes are grouped if they are slow for the same reason, and, with `by_line`, are of one line.
  Group& group_of(const SlowNode& slow, bool by_line) {
    const std::string location = location_of(slow.node);
    const auto [entry, is_new] =
        numbers_.try_emplace({slow.kind, slow.why, by_line ? location : ""}, groups_.size());
    if (is_new) {
      groups_.push_back({{.kind = slow.kind,
                          .node = slow.node,
                          .location = location,
                          .why = slow.why,
                          .remedy = slow.remedy}});
    }
    groups_[entry->second].nodes.insert(slow.node);
    return groups_[entry->second];
  }

  void add_call(const Call& call, double runs) {
    const double seconds = runs * timing_.call(call);
    compute_ += seconds;
    const std::vector<std::string> nodes = nodes_of(call);
    const auto own =
        std::ranges::find_if(nodes, [&](const auto& node) { return recorded_.contains(node); });
    if (own != nodes.end()) recorded_[*own] += seconds;
    if (!target_.libraries_take_halves || matrix_flops(call) == 0) return;
    if (call.inputs[0].dtype == DType::kFloat32 && !has_flag(call, "tf32")) {
      if (!blockwise_.contains(nodes[0])) add_float32(call, nodes[0], runs);
    } else if (call.inputs[0].dtype != DType::kFloat64 && is_misaligned_matmul(call, target_)) {
      add_misaligned(call, nodes[0], seconds);
    }
  }

  bool is_mixed() const { return planned_.options.precision == Precision::kBf16Mixed; }

  Call in_bfloat16(Call call) const {
    fuse::for_each_view(call, [](View& view) {
      if (view.dtype == DType::kFloat32) view.dtype = DType::kBFloat16;
    });
    return call;
  }

  void add_float32(const Call& call, const std::string& node, double runs) {
    Group& group = group_of({.kind = "float32_matmul",
                             .node = node,
                             .why = "it multiplies in float32, which uses no tensor cores",
                             .remedy = is_mixed() ? "Give it bfloat16 operands."
                                                  : "Set the precision to bf16-mixed, or to tf32."},
                            /*by_line=*/false);
    group.path.extra_seconds += runs * (timing_.call(call) - timing_.call(in_bfloat16(call)));
    group.may_be_negligible = is_mixed();
  }

  void add_misaligned(const Call& call, const std::string& node, double seconds) {
    // An estimate: without 16-byte loads, cuBLAS takes kernels that were made for older GPUs.
    constexpr double kSlowdown = 4;
    const std::array operands = {call.inputs[0], call.inputs[1], call.outputs[0]};
    const View& operand = *std::ranges::find_if_not(
        operands, [&](const View& view) { return is_aligned(view, target_.matmul_alignment); });
    Group& group = group_of(
        {.kind = "misaligned_matmul",
         .node = node,
         .why = fmt::format("an operand's rows, {} elements apart, are not aligned to {} bytes",
                            operand.strides[leading_dim(operand)], target_.matmul_alignment),
         .remedy = "Make its sizes, and the starts of its slices, multiples of 8."},
        /*by_line=*/true);
    group.path.extra_seconds += seconds * (kSlowdown - 1);
    group.may_be_negligible = true;
  }

  // A node's real calls count once, and each of its fast calls, forward and backward, against them.
  void add_recorded(const SlowNode& slow) {
    SlowPath& path = group_of(slow, /*by_line=*/true).path;
    path.extra_bytes += slow.extra_bytes;
    if (slow.fast || slow.kind == "library_fallback")
      path.extra_seconds += std::exchange(recorded_[slow.node], 0);
    if (!slow.fast) return;
    const Call fast = blockwise_.contains(slow.node) ? in_bfloat16(*slow.fast) : *slow.fast;
    path.extra_seconds -= timing_.call(fast) * data_.micro_batches / stages();
  }

  // Mixed precision computes with a matrix in bfloat16, and only an optimizer needs more of it.
  void add_frozen_weights() {
    const Ir& graph = *planned_.graph;
    for (const Stage& stage : data_.stages) {
      for (const Port& port : stage.ports) {
        const auto source = graph.sources.find(port.name);
        if (port.kind != PortKind::kParameter || port.dtype != DType::kFloat32 ||
            port.layout.dims.size() < 2 || source == graph.sources.end())
          continue;
        const Node& node = graph.producer(source->second);
        if (!is_parameter(node) || is_trainable(node)) continue;
        Group& group = group_of(
            {.kind = "wide_frozen_weight",
             .node = node.origin.name,
             .why = "it is frozen, but is held in float32",
             .remedy = "Store frozen weights in bfloat16, as model.to(torch.bfloat16) does."},
            /*by_line=*/false);
        group.path.extra_bytes += element_count(local_shape(port.layout, {})) *
                                  size_of(DType::kBFloat16) / std::ssize(data_.stages);
        group.may_be_negligible = true;
      }
    }
  }

  std::vector<SlowPath> sorted_paths() {
    // Time and memory are compared as shares of the plan's own.
    const auto arena = static_cast<double>(data_.program_of(0).arena_bytes);
    const auto share_of = [&](const SlowPath& path) {
      return path.extra_seconds / compute_ +
             static_cast<double>(path.extra_bytes) / std::max(arena, 1.0);
    };
    std::vector<SlowPath> paths;
    for (Group& group : groups_) {
      SlowPath& path = group.path;
      if (group.may_be_negligible && share_of(path) < kLeastShare) continue;
      path.count = static_cast<int>(group.nodes.size());
      path.extra_seconds = std::max(path.extra_seconds, 0.0);
      paths.push_back(std::move(path));
    }
    std::ranges::stable_sort(paths, std::greater(), share_of);
    return paths;
  }

  const Planned& planned_;
  const PlanData& data_;
  Target target_;
  Timing timing_;
  std::map<std::string_view, Location> locations_;
  std::map<std::string, double> recorded_;  // The seconds of the calls of each recorded node.
  // Their fast path is in bfloat16, so their cost includes that of float32.
  std::set<std::string> blockwise_;
  double compute_ = 0;  // The seconds of all calls.
  std::map<std::tuple<std::string, std::string, std::string>, size_t> numbers_;
  std::vector<Group> groups_;
};

}  // namespace
}  // namespace internal

std::vector<SlowPath> Plan::slow_paths() const { return internal::SlowPathFinder(*planned_).run(); }

std::string SlowPath::to_string() const {
  std::vector<std::string> costs;
  if (extra_seconds > 0) costs.push_back(internal::show_seconds(extra_seconds) + " more a step");
  if (extra_bytes > 0)
    costs.push_back(internal::show_bytes(static_cast<double>(extra_bytes)) + " more memory");
  return fmt::format("{}{}\"{}\"{}: {}.{} {}", location, location.empty() ? "" : ": ", node,
                     count > 1 ? fmt::format(" and {} more like it", count - 1) : "", why,
                     costs.empty() ? "" : fmt::format(" About {}.", fmt::join(costs, ", and ")),
                     remedy);
}

}  // namespace shardwright
