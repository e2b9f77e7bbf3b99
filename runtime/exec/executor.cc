#include "runtime/exec/executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/base/boxes.h"
#include "core/base/error.h"
#include "core/op/op.h"
#include "core/optim/optim.h"
#include "core/passes/passes.h"
#include "runtime/exec/port_copies.h"
#include "runtime/exec/replay.h"

namespace shardwright::internal {
namespace {

// Adds its own lifetime, in milliseconds, to a counter.
class Timer {
 public:
  explicit Timer(double& milliseconds) : milliseconds_(milliseconds) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() {
    milliseconds_ += std::chrono::duration<double, std::milli>(Clock::now() - began_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  double& milliseconds_;
  Clock::time_point began_ = Clock::now();
};

void launch_all(const std::vector<KernelLaunch>& launches) {
  for (const KernelLaunch& launch : launches) launch.kernel->launch(launch.operands);
}

// Returns the bytes that a rank contributes to a collective.
int64_t bytes_of(const Collective& collective, int64_t members) {
  int64_t bytes = collective.count * size_of(collective.dtype);
  if (collective.kind == Collective::Kind::kReduceScatter) bytes *= members;
  for (const Message& message : collective.sends) bytes += message.bytes;
  return bytes;
}

bool is_persistent(PortKind kind) {
  return kind == PortKind::kParameter || kind == PortKind::kState || kind == PortKind::kConstant;
}

bool is_picked(const Port& port, PortKind kind, const PortNames& names) {
  return port.kind == kind && (names.empty() || names.contains(port.name));
}

// Feeds, and the tensors that a CPU rank saves, move in slabs of about this many elements, because
// each copy takes memory outside the arena.
constexpr int64_t kSlabElements = 1 << 19;
// Other tensors move in larger slabs. Each counts as progress, so a slow disk is not a hang.
constexpr int64_t kLargeSlabElements = 1 << 24;

// Whether the executor itself gives that feed its value.
bool is_own_feed(const Port& port) {
  return port.name == kStepInput || port.name == kUpdatesInput || port.name == kGivenRateInput;
}

int micro_batches_of(const Port& port, const PlanData& plan) {
  return has_micro_batch_axis(sharded_axes(port.layout)) ? plan.micro_batches : 1;
}

}  // namespace

struct Executor::State {
  State(std::shared_ptr<const PlanData> data, Device& device, Communicator& communicator,
        std::shared_ptr<Activity> shown, RankProgram* training)
      : plan(std::move(data)),
        device(device),
        communicator(communicator),
        activity(std::move(shown)),
        calls(plan->program_of(communicator.rank()).calls),
        rank(communicator.rank() % plan->stage_ranks),
        stage(plan->stage_of(communicator.rank())),
        program(*plan, device, communicator, *activity, training),
        gradients(program.gradients(), device),
        update(program.update(), device) {
    for (size_t p = 0; p < stage.ports.size(); ++p) {
      if (is_persistent(stage.ports[p].kind)) persistent.emplace(stage.ports[p].name, p);
    }
  }

  void launch_unless_skipped(const KernelLaunch& launch, StepStats& stats) {
    if (launches_to_skip > 0) {
      --launches_to_skip;
    } else if (launch.skip) {
      int64_t count = 0;
      device.download(std::as_writable_bytes(std::span(&count, 1)), launch.operands.inputs[0]);
      if (count <= launch.skip->at_most) launches_to_skip = launch.skip->launches;
    } else {
      activity->enter(computing, launch.call < 0 ? nullptr : &calls[launch.call]);
      launch.kernel->launch(launch.operands);
      stats.matrix_flops += launch.matrix_flops;
    }
  }

  Instruction take(const RankStep& step, StepStats& stats) {
    if (const auto* launch = std::get_if<KernelLaunch>(&step)) {
      launch_unless_skipped(*launch, stats);
      return {Instruction::Kind::kLaunch, launch->call};
    }
    if (const auto* start = std::get_if<Start>(&step)) {
      Exchange& exchange = *start->exchange;
      launch_all(exchange.before);
      if (exchange.collective) bucket.push_back(&exchange);
      if (!exchange.joins_next && !bucket.empty()) start_bucket(stats);
      return {Instruction::Kind::kStart, exchange.call};
    }
    const Exchange& exchange = *std::get<Wait>(step).exchange;
    if (exchange.collective) {
      const Timer timer(stats.comm_wait_ms);
      activity->enter(ActivityKind::kCommunicating, &calls[exchange.call]);
      communicator.wait(exchange.ticket);
    }
    launch_all(exchange.after);
    return {Instruction::Kind::kWait, exchange.call};
  }

  void start_bucket(StepStats& stats) {
    const Call& first = calls[bucket.front()->call];
    activity->enter(ActivityKind::kCommunicating, &first);
    collectives.clear();
    for (const Exchange* exchange : bucket) {
      if (!exchange->collective) continue;
      collectives.push_back(&*exchange->collective);
      stats.bytes_sent += bytes_of(*exchange->collective, exchange->members);
    }
    const int64_t ticket = communicator.start_together(collectives);
    for (Exchange* exchange : bucket) exchange->ticket = ticket;
    if (computing != ActivityKind::kComputing) activity->queue(ticket, first);
    bucket.clear();
  }

  void run(const std::vector<RankStep>& steps, StepStats& stats) {
    launches_to_skip = 0;
    for (const RankStep& step : steps) take(step, stats);
  }

  void run_timed(const std::vector<RankStep>& steps, StepStats& stats) {
    const size_t first = stats.timeline.size();
    launches_to_skip = 0;
    device.mark_time();
    for (const RankStep& step : steps) {
      stats.timeline.push_back({take(step, stats)});
      device.mark_time();
    }
    const std::vector<double> intervals = device.take_intervals();
    stats.call_ms.resize(calls.size());
    for (size_t i = 0; i < steps.size(); ++i) {
      TimedCall& timed = stats.timeline[first + i];
      timed.ms = intervals[i];
      stats.call_ms[timed.instruction.call] += timed.ms;
    }
  }

  void finish(StepStats& stats) {
    activity->enter(computing);
    device.synchronize();
    stats.comm_wait_ms += communicator.take_device_wait_ms();
  }

  PortCursor cursor_at(size_t p, int micro_batch) const {
    return {device, program.port_address(p, micro_batch), stage.ports[p].dtype,
            program.port_placement(p)};
  }

  // A shard that is one box comes in slabs of `most` elements.
  void read_port(size_t p, const std::function<void(Piece)>& take, int64_t most = INT64_MAX) {
    const Port& port = stage.ports[p];
    const std::vector<ShardBox> boxes = shard_boxes(port.layout, {rank, 0});
    if (boxes.empty()) return;
    PortCursor from = cursor_at(p, 0);
    if (boxes.size() == 1) {
      for (const Box& slab : slabs_of(boxes[0].global, most)) {
        Array part(port.dtype, shape_of(slab));
        from.read(part.bytes());
        take({port.name, global_shape(port.layout), slab, std::move(part)});
      }
      return;
    }
    Array shard(port.dtype, local_shape(port.layout, {rank, 0}));
    from.read(shard.bytes());
    for (const ShardBox& box : boxes)
      take({port.name, global_shape(port.layout), box.global, shard.slice(box.local)});
  }

  void write_port(size_t p, const Reader& reader) {
    const Port& port = stage.ports[p];
    const auto read = [&](const Box& box) {
      Array part = reader(port.name, box);
      if (part.shape() != shape_of(box))
        throw Error(fmt::format("a part of \"{}\" came in the wrong shape", port.name));
      if (part.dtype() != port.dtype) part = part.cast(port.dtype);
      return part;
    };
    const int64_t most = port.kind == PortKind::kFeed ? kSlabElements : kLargeSlabElements;
    for (int t = 0; t < micro_batches_of(port, *plan); ++t) {
      const std::vector<ShardBox> boxes = shard_boxes(port.layout, {rank, t});
      if (boxes.empty()) continue;
      PortCursor to = cursor_at(p, t);
      if (boxes.size() == 1) {
        for (const Box& slab : slabs_of(boxes[0].global, most)) to.write(read(slab).bytes());
        continue;
      }
      Array shard(port.dtype, local_shape(port.layout, {rank, t}));
      for (const ShardBox& box : boxes) shard.assign(box.local, read(box.global));
      to.write(shard.bytes());
    }
  }

  std::shared_ptr<const PlanData> plan;
  Device& device;
  Communicator& communicator;
  std::shared_ptr<Activity> activity;
  // A GPU's host only queues the work, and cannot tell which op is running.
  const ActivityKind computing = device.kind() == DeviceKind::kCpu
                                     ? ActivityKind::kComputing
                                     : ActivityKind::kWaitingForDevice;
  const std::vector<Call>& calls;
  int rank;  // The rank within its pipeline stage.
  const Stage& stage;
  RankProgram program;
  int64_t launches_to_skip = 0;
  Replay gradients;
  Replay update;
  std::multimap<std::string_view, size_t> persistent;  // The persistent ports, by name.
  bool was_written = false;       // Whether the bf16 weight cache may be stale.
  std::vector<Exchange*> bucket;  // The transfers that will start together with a later one.
  std::vector<const Collective*> collectives;
  std::unique_ptr<Buffer> ballot;  // The number that `agree` reduces.
  Collective agreement;
};

Executor::Executor(std::shared_ptr<const PlanData> plan, Device& device, Communicator& communicator,
                   std::shared_ptr<Activity> activity) {
  if (plan->ranks() != communicator.size()) {
    throw PlanError(fmt::format("the plan is for {} ranks, but the job has {}", plan->ranks(),
                                communicator.size()));
  }
  state_ =
      std::make_unique<State>(std::move(plan), device, communicator, std::move(activity), nullptr);
  StepStats unused;
  const Activity::Step shown(*state_->activity, 0, *state_->plan, communicator);
  state_->run(state_->program.init(), unused);
  state_->finish(unused);
}

Executor::Executor(std::shared_ptr<const PlanData> plan, Executor& training) {
  State& other = *training.state_;
  if (plan->ranks() != other.plan->ranks() || plan->stage_ranks != other.plan->stage_ranks)
    throw PlanError("an evaluation plan must have the ranks and stages of the training plan");
  state_ = std::make_unique<State>(std::move(plan), other.device, other.communicator,
                                   other.activity, &other.program);
}

Executor::~Executor() = default;

StepStats Executor::run(int64_t step, const Reader& feeds, const RunOptions& options) {
  StepStats stats;
  feed(step, feeds, stats);
  run_fed(step, options, stats);
  return stats;
}

void Executor::feed(int64_t step, const Reader& feeds, StepStats& stats) {
  const Activity::Step shown(*state_->activity, step, *state_->plan, state_->communicator);
  state_->activity->enter(ActivityKind::kReadingData);
  const Timer timer(stats.data_wait_ms);
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (port.kind == PortKind::kFeed && !is_own_feed(port)) state_->write_port(p, feeds);
  }
}

void Executor::run_fed(int64_t step, const RunOptions& options, StepStats& stats) {
  const Activity::Step shown(*state_->activity, step, *state_->plan, state_->communicator);
  state_->activity->enter(state_->computing);
  const Reader own_feeds = [&](const std::string& name, const Box& /*box*/) {
    if (name == kGivenRateInput) return Array::of<double>({}, {options.lr.value_or(-1)});
    return Array::of<int64_t>(
        {}, {name == kStepInput ? step : options.updates_done.value_or(step - 1)});
  };
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (port.kind == PortKind::kFeed && is_own_feed(port)) state_->write_port(p, own_feeds);
  }
  const double waited_before = stats.comm_wait_ms;
  {
    const Timer timer(stats.compute_ms);
    if (std::exchange(state_->was_written, false))
      state_->run(state_->program.refresh_weight_cache(), stats);
    if (options.profile) {
      state_->run_timed(state_->program.gradients().steps, stats);
      if (options.update) state_->run_timed(state_->program.update().steps, stats);
    } else {
      state_->run(state_->gradients.next(), stats);
      if (options.update) state_->run(state_->update.next(), stats);
    }
    if (options.meanwhile) options.meanwhile();
    state_->finish(stats);
  }
  stats.compute_ms -= stats.comm_wait_ms - waited_before;
}

int32_t Executor::agree(int64_t step, int32_t number, StepStats& stats) {
  State& state = *state_;
  if (state.communicator.size() == 1) return number;
  const Activity::Step shown(*state.activity, step, *state.plan, state.communicator);
  state.activity->enter(ActivityKind::kCommunicating);
  const Timer timer(stats.comm_wait_ms);
  if (!state.ballot) {
    state.ballot = state.device.allocate(sizeof(number));
    state.agreement = {.group = state.program.connect_all(state.communicator),
                       .dtype = DType::kInt32,
                       .combiner = Combiner::kMax,
                       .send = state.ballot->data(),
                       .receive = state.ballot->data(),
                       .count = 1};
  }
  const auto bytes = std::as_writable_bytes(std::span(&number, 1));
  state.device.upload(state.ballot->data(), bytes);
  state.communicator.wait(state.communicator.start(state.agreement));
  state.device.synchronize();
  state.device.download(bytes, state.ballot->data());
  state.communicator.take_device_wait_ms();  // The timer has counted it.
  return number;
}

void Executor::read(PortKind kind, const std::function<void(Piece)>& take, const PortNames& names) {
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (is_picked(port, kind, names) && is_first_replica(port.layout, state_->rank))
      state_->read_port(p, take);
  }
}

// Each tensor goes to the replica that has been given least so far. Every rank computes the same
// assignment, so none needs to communicate.
void Executor::read_share(const std::function<void(Piece)>& take) {
  struct Replicas {
    std::vector<int64_t> given;  // Bytes, for each.
    int64_t own = 0;
  };
  const int64_t most =
      state_->device.kind() == DeviceKind::kCpu ? kSlabElements : kLargeSlabElements;
  std::vector<std::pair<AxisList, Replicas>> by_sharding;
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (port.kind != PortKind::kParameter && port.kind != PortKind::kState) continue;
    const AxisList axes = sharded_axes(port.layout);
    auto found =
        std::ranges::find_if(by_sharding, [&](const auto& row) { return row.first == axes; });
    if (found == by_sharding.end()) {
      Replicas replicas{std::vector<int64_t>(state_->plan->stage_ranks / block_count(axes))};
      const int64_t first = first_replica(port.layout, state_->rank);
      for (int rank = 0; rank < state_->rank; ++rank)
        replicas.own += first_replica(port.layout, rank) == first ? 1 : 0;
      found = by_sharding.emplace(by_sharding.end(), axes, std::move(replicas));
    }
    auto& [given, own] = found->second;
    const auto least = std::ranges::min_element(given);
    *least += TensorType{port.dtype, global_shape(port.layout)}.bytes();
    if (least - given.begin() == own) state_->read_port(p, take, most);
  }
}

std::vector<Piece> Executor::read(PortKind kind, const PortNames& names) {
  std::vector<Piece> pieces;
  read(
      kind, [&](Piece piece) { pieces.push_back(std::move(piece)); }, names);
  return pieces;
}

void Executor::write(std::string_view name, const Reader& reader) {
  const auto [first, last] = state_->persistent.equal_range(name);
  state_->was_written = true;
  for (auto port = first; port != last; ++port) state_->write_port(port->second, reader);
}

void Executor::for_each_box(PortKind kind,
                            const std::function<void(const std::string&, const Box&)>& take) const {
  for (const Port& port : state_->stage.ports) {
    if (port.kind != kind) continue;
    for (const ShardBox& box : shard_boxes(port.layout, {state_->rank, 0}))
      take(port.name, box.global);
  }
}

Reader read_from(const Arrays& arrays) {
  return [&arrays](const std::string& name, const Box& box) {
    const auto found = arrays.find(name);
    if (found == arrays.end())
      throw ValueError(fmt::format("there is no array named \"{}\"", name));
    return found->second.slice(box);
  };
}

Reader read_from(FileValue value) {
  return [value = std::move(value)](const std::string& name, const Box& box) {
    if (!lies_within(box, value.shape))
      throw ValueError(fmt::format("\"{}\" has no part {} in its file", name, slice_text(box)));
    return read_box(value, box);
  };
}

void assemble(std::vector<Piece> pieces, Arrays& arrays) {
  for (Piece& piece : pieces) {
    if (piece.data.shape() == piece.shape) {
      arrays.insert_or_assign(piece.name, std::move(piece.data));
      continue;
    }
    arrays.try_emplace(piece.name, piece.data.dtype(), piece.shape)
        .first->second.assign(piece.box, piece.data);
  }
}

void add_empty_ports(const PlanData& plan, PortKind kind, const PortNames& names, Arrays& arrays) {
  for (const Stage& stage : plan.stages) {
    for (const Port& port : stage.ports) {
      if (is_picked(port, kind, names))
        arrays.try_emplace(port.name, port.dtype, global_shape(port.layout));
    }
  }
}

std::map<std::string, Box, std::less<>> needed_boxes(const PlanData& plan, int rank) {
  std::map<std::string, Box, std::less<>> needed;
  for (const Port& port : plan.stage_of(rank).ports) {
    if (port.kind != PortKind::kFeed && !is_persistent(port.kind)) continue;
    for (int t = 0; t < micro_batches_of(port, plan); ++t) {
      for (const ShardBox& box : shard_boxes(port.layout, {rank % plan.stage_ranks, t})) {
        Box& around = needed.try_emplace(port.name, box.global).first->second;
        for (size_t d = 0; d < around.size(); ++d) {
          around[d] = {std::min(around[d].begin, box.global[d].begin),
                       std::max(around[d].end, box.global[d].end)};
        }
      }
    }
  }
  return needed;
}

}  // namespace shardwright::internal
