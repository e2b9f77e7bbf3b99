#include "runtime/exec/rank_program.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

#include "kernels/call_cost.h"
#include "kernels/call_loop.h"
#include "parallel/layout/route.h"
#include "parallel/plan/stretches.h"
#include "parallel/verify/check.h"
#include "runtime/exec/borrowing.h"
#include "runtime/exec/tuner.h"

namespace shardwright::internal {
namespace {

Collective::Kind collective_kind(TransferKind kind) {
  if (kind == TransferKind::kAllReduce) return Collective::Kind::kAllReduce;
  if (kind == TransferKind::kAllGather) return Collective::Kind::kAllGather;
  return kind == TransferKind::kReduceScatter ? Collective::Kind::kReduceScatter
                                              : Collective::Kind::kExchange;
}

std::byte* first_element(std::byte* buffer, const View& view) {
  return buffer + view.offset * size_of(view.dtype);
}

}  // namespace

RankProgram::RankProgram(const PlanData& plan, Device& device, Communicator& communicator,
                         Activity& activity, RankProgram* training)
    : plan_(plan),
      adapted_(training == nullptr
                   ? nullptr
                   : std::make_unique<Program>(plan.program_of(communicator.rank()))),
      program_(adapted_ ? *adapted_ : plan.program_of(communicator.rank())),
      stage_(communicator.rank() / plan.stage_ranks),
      rank_(communicator.rank() % plan.stage_ranks),
      training_(training),
      groups_(training != nullptr ? training->groups_ : std::make_shared<Groups>()) {
  // Connecting comes first, so that a rank that fails below leaves no other waiting for it.
  activity.enter(ActivityKind::kConnecting);
  connect(communicator);
  activity.enter(ActivityKind::kCompiling);
  check_ports();
  if (training_ != nullptr) borrow_parameters();
  arena_ = std::make_unique<Arena>(plan_, communicator.rank(), device, borrowed_);
  compile(device);
  copy_parameters();
  list_steps(device);
  find_weight_cache_steps();
}

RankProgram::~RankProgram() = default;

void RankProgram::list_steps(Device& device) {
  const std::vector<std::vector<LaunchStretch>> by_task = launch_stretches(plan_, program_);
  Tuner tuner(device, borrowed_);
  for (const Entry& entry : program_.order) {
    if (!runs(entry)) continue;
    const Task& task = program_.tasks[entry.task];
    auto& [steps, stretches] = task.phase == Phase::kInit     ? init_
                               : task.phase == Phase::kUpdate ? update_
                                                              : gradients_;
    for (const LaunchStretch& stretch : by_task[entry.task]) {
      stretches.push_back({std::ssize(steps) + stretch.first,
                           stretch.count,
                           {stretch.number, entry.micro_batch % stretch.period}});
    }
    for (const Instruction& instruction : task.instructions) {
      const Run run = {instruction.call, entry.micro_batch};
      const Call& call = program_.calls[instruction.call];
      if (instruction.kind == Instruction::Kind::kLaunch) {
        KernelLaunch launch{kernels_.at(&call).get(), operands_of(run), matrix_flops(call),
                            run.first};
        if (call.kind == kSkipCall) {
          launch.skip = Skip::of(call);
        } else {
          // The arena holds no values yet, so autotuning may overwrite it.
          tuner.tune(*launch.kernel, call, launch.operands);
        }
        steps.emplace_back(std::move(launch));
      } else if (instruction.kind == Instruction::Kind::kStart) {
        steps.emplace_back(Start{&(exchanges_[run] = exchange_of(run))});
      } else {
        steps.emplace_back(Wait{&exchanges_.at(run)});
      }
    }
  }
}

void RankProgram::find_weight_cache_steps() {
  const std::vector<Port>& ports = plan_.stages[stage_].ports;
  std::set<int> cached;
  for (size_t p = 0; p < ports.size(); ++p) {
    if (ports[p].kind == PortKind::kWeightCache) cached.insert(program_.port_buffers[p]);
  }
  std::ranges::copy_if(
      init_.steps, std::back_inserter(weight_cache_steps_), [&](const RankStep& step) {
        const KernelLaunch* launch = std::get_if<KernelLaunch>(&step);
        return launch != nullptr &&
               std::ranges::any_of(program_.calls[launch->call].outputs,
                                   [&](const View& view) { return cached.contains(view.buffer); });
      });
}

void RankProgram::check_ports() const {
  const std::vector<Port>& ports = plan_.stages[stage_].ports;
  for (size_t p = 0; p < ports.size(); ++p) {
    for (int t = 0;
         t < (has_micro_batch_axis(sharded_axes(ports[p].layout)) ? plan_.micro_batches : 1); ++t) {
      const TensorType type{ports[p].dtype, local_shape(ports[p].layout, {rank_, t})};
      const Placement placement = program_.placement_of(p);
      const int64_t room = program_.buffers[program_.port_buffers[p]].bytes / size_of(type.dtype);
      const int64_t last = element_count(type.shape) - 1;
      // The rows are counted first, as a damaged plan's last place may overflow.
      if (last >= 0 &&
          ((!placement.is_dense() && last / placement.width > room / placement.pitch) ||
           placement.of(last) >= room)) {
        refuse_plan(fmt::format("the buffer of \"{}\" is too small", ports[p].name));
      }
    }
  }
}

// Every stage gets the process groups that any stage needs, since all ranks connect together.
void RankProgram::connect(Communicator& communicator) {
  Groups& groups = *groups_;
  const size_t connected = groups.size();
  for (const Transfer& transfer : plan_.transfers) {
    if (is_named(transfer.kind) &&
        std::find(groups.begin(), groups.end(), transfer.group) == groups.end())
      groups.emplace_back(transfer.group);
  }
  if (training_ == nullptr || groups.size() > connected) connect_groups(communicator);
}

int RankProgram::connect_all(Communicator& communicator) {
  const auto found = std::ranges::find_if(*groups_, [&](const std::optional<AxisList>& group) {
    return !group || block_count(*group) == plan_.ranks();
  });
  const auto number = static_cast<int>(found - groups_->begin());
  if (found == groups_->end()) {
    groups_->emplace_back();
    connect_groups(communicator);
  }
  return number;
}

void RankProgram::connect_groups(Communicator& communicator) const {
  std::vector<std::vector<int>> members;
  for (const std::optional<AxisList>& group : *groups_) {
    if (!group) {
      std::vector<int>& all = members.emplace_back(plan_.ranks());
      std::iota(all.begin(), all.end(), 0);
      continue;
    }
    members.push_back(group_of(rank_, *group));
    for (int& member : members.back()) member += stage_ * plan_.stage_ranks;
  }
  communicator.connect(members);
}

void RankProgram::borrow_parameters() {
  const std::vector<Port>& training_ports = training_->plan_.stages[training_->stage_].ports;
  std::map<std::string_view, size_t> lent;
  for (size_t p = 0; p < training_ports.size(); ++p) {
    if (training_ports[p].kind == PortKind::kParameter) lent[training_ports[p].name] = p;
  }
  const std::vector<Port>& ports = plan_.stages[stage_].ports;
  Relocations wanted;
  std::map<int, size_t> lenders;  // For each parameter's buffer, its port in the training plan.
  for (size_t p = 0; p < ports.size(); ++p) {
    if (ports[p].kind != PortKind::kParameter) continue;
    const auto found = lent.find(ports[p].name);
    if (found == lent.end() || training_ports[found->second] != ports[p])
      refuse_plan(fmt::format("\"{}\" is not sharded as in the training plan", ports[p].name));
    const int buffer = program_.port_buffers[p];
    lenders[buffer] = found->second;
    if (const Placement placement = training_->port_placement(found->second);
        placement != Placement())
      wanted[buffer] = {buffer, ports[p].dtype, placement};
  }
  const Relocations made = read_in_place(wanted, plan_.device, *adapted_);
  for (const auto& [buffer, port] : lenders) {
    if (made.contains(buffer) || !wanted.contains(buffer)) {
      borrowed_[buffer] = training_->port_address(port, 0);
      continue;
    }
    const int64_t elements = element_count(local_shape(training_ports[port].layout, {rank_, 0}));
    parameter_copies_.emplace_back(dense_copy_of(wanted.at(buffer), elements), port);
  }
}

void RankProgram::copy_parameters() {
  for (const auto& [copy, port] : parameter_copies_) {
    gradients_.steps.emplace_back(
        KernelLaunch{kernels_.at(&copy).get(),
                     {.inputs = {first_element(training_->port_address(port, 0), copy.inputs[0])},
                      .outputs = {arena_->address(copy.outputs[0].buffer, 0)}}});
  }
}

bool RankProgram::runs(const Entry& entry) const {
  return training_ == nullptr || program_.tasks[entry.task].phase != Phase::kInit;
}

void RankProgram::compile(Device& device) {
  std::vector<const Call*> calls;
  for (const auto& [copy, port] : parameter_copies_) calls.push_back(&copy);
  for (const Entry& entry : program_.order) {
    if (!runs(entry)) continue;
    for (const Instruction& instruction : program_.tasks[entry.task].instructions) {
      const Call& call = program_.calls[instruction.call];
      if (instruction.kind == Instruction::Kind::kLaunch && kernels_.try_emplace(&call).second) {
        if (call.kind == CallKind::kNative) {
          kernels_[&call] =
              (training_ != nullptr ? training_ : this)->natives_.prepare(call, device);
        } else if (call.kind != kSkipCall) {
          calls.push_back(&call);
        }
      }
      if (instruction.kind != Instruction::Kind::kStart) continue;
      std::unique_ptr<Route>& route = routes_[{instruction.call, entry.micro_batch}];
      if (route) continue;
      route = std::make_unique<Route>(route_of(transfer_of(plan_, call), plan_.stage_ranks, stage_,
                                               {rank_, entry.micro_batch}));
      if (route->staging_bytes > call.workspace_bytes)
        refuse_plan(fmt::format("\"{}\" has too little staging memory", call.name));
      for (const Call& copy : route->before) calls.push_back(&copy);
      for (const Call& copy : route->after) calls.push_back(&copy);
    }
  }
  std::vector<std::shared_ptr<Kernel>> kernels = prepare_calls(device, calls);
  for (size_t i = 0; i < calls.size(); ++i) kernels_[calls[i]] = std::move(kernels[i]);
}

Operands RankProgram::operands_of(Run run) const {
  const auto [id, t] = run;
  const Call& call = program_.calls[id];
  Operands operands;
  for (const View& view : call.inputs)
    operands.inputs.push_back(first_element(arena_->address(view.buffer, t), view));
  for (const View& view : call.outputs)
    operands.outputs.push_back(first_element(arena_->address(view.buffer, t), view));
  for (int number : call.arguments) {
    const Argument& argument = plan_.arguments[number];
    operands.arguments.push_back(argument.constant +
                                 argument.scale * block_of(argument.block, {rank_, t}).begin);
  }
  if (program_.workspaces[id] >= 0)
    operands.workspace = arena_->address(program_.workspaces[id], t);
  return operands;
}

Exchange RankProgram::exchange_of(Run run) const {
  const Transfer& transfer = transfer_of(plan_, program_.calls[run.first]);
  const Route& route = *routes_.at(run);
  const Operands ends = operands_of(run);
  const std::array<std::byte*, 3> areas = {ends.inputs.empty() ? nullptr : ends.inputs[0],
                                           ends.outputs.empty() ? nullptr : ends.outputs[0],
                                           ends.workspace};
  const auto launches_of = [&](const std::vector<Call>& copies) {
    std::vector<KernelLaunch> launches;
    for (const Call& copy : copies) {
      const View& from = copy.inputs[0];
      const View& to = copy.outputs[0];
      launches.push_back({kernels_.at(&copy).get(),
                          {.inputs = {first_element(areas.at(from.buffer), from)},
                           .outputs = {first_element(areas.at(to.buffer), to)}}});
    }
    return launches;
  };
  const auto data_of = [&](const Stretch& stretch) {
    return areas.at(stretch.area) + stretch.offset;
  };

  Exchange exchange{.call = run.first,
                    .before = launches_of(route.before),
                    .members = block_count(transfer.group),
                    .after = launches_of(route.after),
                    .joins_next = transfer.joins_next};
  if (route.sends.empty() && route.receives.empty()) return exchange;
  Collective collective{.kind = collective_kind(transfer.kind),
                        .dtype = transfer.dtype,
                        .combiner = transfer.from.combiner,
                        .count = route.count};
  if (is_named(transfer.kind)) {
    collective.group = static_cast<int>(
        std::find(groups_->begin(), groups_->end(), transfer.group) - groups_->begin());
    collective.send = data_of(route.sends[0]);
    collective.receive = data_of(route.receives[0]);
  } else {
    for (const Stretch& send : route.sends)
      collective.sends.push_back({send.peer, data_of(send), send.bytes});
    for (const Stretch& receive : route.receives)
      collective.receives.push_back({receive.peer, data_of(receive), receive.bytes});
  }
  exchange.collective = std::move(collective);
  return exchange;
}

}  // namespace shardwright::internal
