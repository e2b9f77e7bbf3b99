// Stages are placed from the outputs back, since a stage's part follows from its readers' loops.
#include "kernels/te/placement.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/expr/te/bounds.h"
#include "kernels/te/window.h"

namespace shardwright::internal::te {
namespace {

using codegen::Space;
using Region = std::vector<Interval>;

// Inlining a stage into each of its reads multiplies its terms.
constexpr size_t kMostTerms = 200'000;

class StagePlacer {
 public:
  StagePlacer(const ScheduleState& schedule, const Tensors& tensors,
              const std::vector<Shape>& strides)
      : schedule_(schedule), order_(schedule.stages_behind(tensors)), pool_(result_.pool) {
    std::array<int64_t, 2> counts{};
    for (size_t k = 0; k < tensors.size(); ++k) {
      const bool is_input = op_of(tensors[k]).is_placeholder();
      if (buffers_.contains(known_as(tensors[k])))
        throw ValueError(fmt::format("\"{}\" is among the tensors twice", tensors[k].name()));
      StageBuffer& buffer = result_.buffers[buffer_of(tensors[k])];
      buffer.space = is_input ? Space::kInput : Space::kOutput;
      buffer.place = counts.at(is_input ? 0 : 1)++;
      buffer.shape = tensors[k].shape();
      buffer.strides = strides.empty() ? dense_strides(buffer.shape) : strides[k];
      buffer.starts.assign(buffer.shape.size(), pool_.integer(0));
      if (!is_input) require_root(schedule.stage_of(tensors[k]));
    }
    if (order_.empty()) throw ValueError("none of the tensors is computed");
  }

  Placement run() {
    for (auto stage = order_.rbegin(); stage != order_.rend(); ++stage) infer_region(**stage);
    for (auto stage = order_.rbegin(); stage != order_.rend(); ++stage) {
      if (!(*stage)->is_inlined) place(**stage);
    }
    return std::move(result_);
  }

 private:
  struct Reading {
    const PlacedStage* reader = nullptr;
    std::vector<int> subscripts;  // Before they are clamped.
  };

  TensorKey known_as(const Tensor& tensor) const {
    const StageState* stage = schedule_.find(op_of(tensor));
    return {stage != nullptr ? stage->key.get() : &op_of(tensor), Access::output(tensor)};
  }

  int buffer_of(const Tensor& tensor) {
    const auto [entry, is_new] = buffers_.try_emplace(known_as(tensor), result_.buffers.size());
    const bool is_one_of_several = op_of(tensor).dtypes.size() > 1;
    if (is_new) {
      result_.buffers.push_back(
          {.name = is_one_of_several ? fmt::format("{}.v{}", tensor.name(), Access::output(tensor))
                                     : tensor.name(),
           .dtype = tensor.dtype()});
    }
    return entry->second;
  }

  void require_root(const StageState& stage) {
    if (stage.is_inlined || stage.host != nullptr)
      stage.refuse(stage.is_inlined ? "compute_inline" : "compute_at",
                   "it is one of the function's tensors, so all of it must be stored");
    regions_[&stage] = whole_ranges(stage.op->shape);
  }

  Region region_of(const Tensor& tensor) const {
    const StageState* stage = schedule_.find(op_of(tensor));
    return stage != nullptr ? regions_.at(stage) : whole_ranges(tensor.shape());
  }

  // Its readers have had their say. One that none reads keeps its first element.
  void infer_region(const StageState& stage) {
    const Operation& op = *stage.op;
    Region ranges = regions_.try_emplace(&stage, Region(op.shape.size(), {0, 0})).first->second;
    const Region all = whole_ranges(op.extents());
    ranges.insert(ranges.end(), all.begin() + std::ssize(ranges), all.end());
    for (const auto& [term, read] : reads_[&stage] = reads_of(op, ranges)) {
      const Tensor& input = op.inputs[op.terms[term].integer];
      const StageState* producer = schedule_.find(op_of(input));
      if (producer == nullptr && !buffers_.contains(key_of(input)))
        throw ValueError(
            fmt::format(R"("{}" reads the placeholder "{}", which is not among the tensors)",
                        op.name, input.name()));
      if (producer == nullptr || !read.used) continue;
      Region box = whole_ranges(input.shape());
      for (size_t d = 0; d < box.size(); ++d) {
        box[d] = {std::clamp((*read.used)[d].low, box[d].low, box[d].high),
                  std::clamp((*read.used)[d].high, box[d].low, box[d].high)};
      }
      Region& region = regions_.try_emplace(producer, box).first->second;
      for (size_t d = 0; d < box.size(); ++d) region[d] = join(region[d], box[d]);
    }
  }

  void attach(PlacedStage& placed) {
    const StageState& stage = *placed.stage;
    const auto host = std::ranges::find(result_.stages, stage.host, &PlacedStage::stage);
    if (host == result_.stages.end())
      stage.refuse("compute_at",
                   fmt::format("\"{}\" is inlined, or is not needed, so it has no loops",
                               stage.host->op->name));
    const auto place =
        std::ranges::find(stage.host->loops,
                          stage.host->number_of(stage.host_loop.value(), "compute_at")) -
        stage.host->loops.begin();
    placed.host = &*host;
    placed.host_loop = host->loops[place];
    placed.outer = host->outer;
    placed.outer.insert(host->loops.begin(), host->loops.begin() + place + 1);
    placed.is_shared =
        stage.is_shared || std::ranges::any_of(stage.annotations, [&](const auto& entry) {
          return entry.second.kind == LoopKind::kThread && !stage.reduces(entry.first);
        });
    for (const Reading& reading : readings_[&stage]) {
      if (reading.reader == placed.host || reading.reader->outer.contains(placed.host_loop))
        continue;
      stage.refuse("compute_at", fmt::format(R"("{}" reads it too, outside the loop "{}")",
                                             reading.reader->stage->op->name,
                                             result_.loops[placed.host_loop].name));
    }
  }

  Window window_along(const PlacedStage& placed, size_t d) {
    const Interval whole = regions_.at(placed.stage)[d];
    if (placed.stage->op->shape[d] == 0) return {pool_.integer(0), 0};
    std::vector<int> subscripts;
    if (placed.host != nullptr) {
      for (const Reading& reading : readings_[placed.stage])
        subscripts.push_back(reading.subscripts[d]);
    }
    // What a block shares must serve all its threads.
    return window_of(pool_, subscripts, whole, [&](int64_t loop) {
      return placed.outer.contains(static_cast<int>(loop)) &&
             !(placed.is_shared && result_.loops[loop].annotation.kind == LoopKind::kThread);
    });
  }

  void place(const StageState& stage) {
    PlacedStage& placed = result_.stages.emplace_back(PlacedStage{&stage});
    if (stage.host != nullptr) attach(placed);
    Shape extents = stage.op->extents();
    std::vector<int> starts;
    for (size_t d = 0; d < stage.op->shape.size(); ++d) {
      const Window window = window_along(placed, d);
      starts.push_back(window.start);
      extents[d] = window.size;
    }
    for (const Tensor& output : outputs_of(stage.key)) {
      StageBuffer& buffer = result_.buffers[placed.buffers.emplace_back(buffer_of(output))];
      if (buffer.space == Space::kOutput) continue;
      if (placed.host != nullptr)
        buffer.space = placed.is_shared ? Space::kShared : Space::kPrivate;
      buffer.starts = starts;
      buffer.shape.assign(extents.begin(), extents.begin() + std::ssize(starts));
      buffer.strides = dense_strides(buffer.shape);
    }
    std::vector<int> indices = make_loops(placed, extents);
    for (size_t d = 0; d < starts.size(); ++d)
      placed.element.push_back(indices[d] = pool_.apply(Code::kAdd, {starts[d], indices[d]}));
    inlined_.clear();
    placed.values = values_at(stage, indices, placed);
  }

  // Gives the value of each index, from 0.
  std::vector<int> make_loops(PlacedStage& placed, const Shape& extents) {
    const StageState& stage = *placed.stage;
    const codegen::LoopSchedule played = stage.replay(extents);
    for (int axis = 0; axis < played.axis_count(); ++axis)
      variable_of(stage.axes[axis]).inferred = played.extent(axis);
    std::vector<int> steps;
    for (const int axis : stage.loops) {
      const int number = placed.loops.emplace_back(static_cast<int>(result_.loops.size()));
      steps.push_back(pool_.variable(number, {0, std::max<int64_t>(played.extent(axis) - 1, 0)}));
      result_.loops.push_back({stage.axes[axis].name(), played.extent(axis), stage.annotation(axis),
                               stage.reduces(axis), steps.back()});
    }
    if (element_count(extents) == 0 && (!stage.is_plain() || stage.host != nullptr))
      stage.refuse("lower", "it has no steps, and so cannot be scheduled");
    std::vector<int> values = played.axis_values(pool_, steps);
    for (const codegen::LoopSchedule::Relation& relation : played.relations()) {
      const int fits = pool_.apply(
          Code::kLess, {values[relation.whole], pool_.integer(played.extent(relation.whole))});
      if (relation.is_split && pool_.constant(fits) != 1) placed.guards.push_back(fits);
    }
    values.resize(extents.size());
    return values;
  }

  TermList values_at(const StageState& stage, const std::vector<int>& indices,
                     const PlacedStage& reader) {
    const Operation& op = *stage.op;
    std::vector<int> made;
    for (Term term : op.terms) {
      for (int& arg : term.args) arg = made[arg];
      made.push_back(term.code == Code::kIndex ? indices[term.integer]
                     : term.code == Code::kLoad
                         ? read(op.inputs[term.integer], term.args,
                                reads_.at(&stage).at(static_cast<int>(made.size())), reader)
                         : pool_.add(term));
    }
    if (pool_.terms().size() > kMostTerms)
      stage.refuse(
          "lower",
          fmt::format("with what is inlined, the function is past the limit of {} operations",
                      kMostTerms));
    TermList values;
    for (const int result : op.results) values.push_back(made[result]);
    return values;
  }

  int read(const Tensor& tensor, TermList subscripts, const Read& bounds,
           const PlacedStage& reader) {
    if (element_count(tensor.shape()) == 0) return pool_.add({.type = tensor.dtype()});
    const StageState* producer = schedule_.find(op_of(tensor));
    if (producer != nullptr)
      readings_[producer].push_back({&reader, {subscripts.begin(), subscripts.end()}});
    const Region region = region_of(tensor);
    for (size_t d = 0; d < region.size(); ++d) {
      if (!contains(region[d], bounds.evaluated[d]))
        subscripts[d] = pool_.clamp(subscripts[d], region[d]);
    }
    if (producer == nullptr || !producer->is_inlined)
      return pool_.add({Code::kLoad, tensor.dtype(), subscripts, buffer_of(tensor)});
    TermList& values = inlined_[{producer, subscripts}];
    if (values.empty())
      values = values_at(*producer, {subscripts.begin(), subscripts.end()}, reader);
    return pool_.add({Code::kCast, tensor.dtype(), {values[Access::output(tensor)]}});
  }

  const ScheduleState& schedule_;
  std::vector<StageState*> order_;
  Placement result_;
  TermPool& pool_;
  std::map<TensorKey, int> buffers_;
  std::map<const StageState*, Region> regions_;  // All that is ever computed of each.
  std::map<const StageState*, std::map<int, Read>> reads_;
  std::map<const StageState*, std::vector<Reading>> readings_;
  std::map<std::pair<const StageState*, TermList>, TermList> inlined_;  // Into the present stage.
};

}  // namespace

std::set<int> Placement::loops_in(int term) const {
  std::set<int> found;
  std::set<int> seen;
  for (std::vector<int> pending{term}; !pending.empty();) {
    const Term& next = pool[pending.back()];
    pending.pop_back();
    if (next.code == Code::kIndex) found.insert(static_cast<int>(next.integer));
    std::ranges::copy_if(next.args, std::back_inserter(pending),
                         [&](int arg) { return seen.insert(arg).second; });
  }
  return found;
}

Placement place(const ScheduleState& schedule, const Tensors& tensors,
                const std::vector<Shape>& strides) {
  return StagePlacer(schedule, tensors, strides).run();
}

}  // namespace shardwright::internal::te
