#include "runtime/executor.h"

#include <fmt/format.h>

#include <chrono>

#include "core/error.h"
#include "core/op.h"
#include "runtime/rank_program.h"

namespace shardwright::internal {
namespace {

// Adds the time for which it lives to a figure.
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

void launch_all(const std::vector<Launch>& launches) {
  for (const Launch& launch : launches) launch.kernel->launch(launch.operands);
}

// What a rank hands to the communicator.
int64_t bytes_of(const Collective& collective, int64_t members) {
  int64_t bytes = collective.count * size_of(collective.dtype);
  if (collective.kind == Collective::Kind::kReduceScatter) bytes *= members;
  for (const Message& message : collective.sends) bytes += message.bytes;
  return bytes;
}

}  // namespace

struct Executor::State {
  State(std::shared_ptr<const PlanData> data, Device& device, Communicator& communicator)
      : plan(std::move(data)),
        device(device),
        communicator(communicator),
        rank(communicator.rank() % plan->stage_ranks),
        stage(plan->stage_of(communicator.rank())),
        program(*plan, device, communicator) {}

  void run(const std::vector<Step>& steps, StepStats& stats) {
    for (const Step& step : steps) {
      if (const auto* launch = std::get_if<Launch>(&step)) {
        launch->kernel->launch(launch->operands);
        stats.matrix_flops += launch->matrix_flops;
      } else if (const auto* start = std::get_if<Start>(&step)) {
        Exchange& exchange = *start->exchange;
        launch_all(exchange.before);
        if (!exchange.collective) continue;
        exchange.ticket = communicator.start(*exchange.collective);
        stats.bytes_sent += bytes_of(*exchange.collective, exchange.members);
      } else {
        const Exchange& exchange = *std::get<Wait>(step).exchange;
        if (exchange.collective) {
          const Timer timer(stats.comm_wait_ms);
          communicator.wait(exchange.ticket);
        }
        launch_all(exchange.after);
      }
    }
  }

  void write_port(size_t p, const Reader& reader) {
    const Port& port = stage.ports[p];
    for (int t = 0; t < (has_time(cut_axes(port.layout)) ? plan->micro_batches : 1); ++t) {
      const std::vector<ShardBox> boxes = shard_boxes(port.layout, {rank, t});
      if (boxes.empty()) continue;
      Array shard(port.dtype, local_shape(port.layout, {rank, t}));
      for (const ShardBox& box : boxes) {
        const Array part = reader(port.name, box.global);
        shard.assign(box.local, part.dtype() == port.dtype ? part : part.cast(port.dtype));
      }
      device.upload(program.port_address(p, t), shard.bytes());
    }
  }

  std::shared_ptr<const PlanData> plan;
  Device& device;
  Communicator& communicator;
  int rank;  // Within its stage.
  const Stage& stage;
  RankProgram program;
};

Executor::Executor(std::shared_ptr<const PlanData> plan, Device& device,
                   Communicator& communicator) {
  if (plan->ranks() != communicator.size()) {
    throw PlanError(fmt::format("the plan is for {} ranks, but the job has {}", plan->ranks(),
                                communicator.size()));
  }
  state_ = std::make_unique<State>(std::move(plan), device, communicator);
  StepStats unused;
  state_->run(state_->program.init(), unused);
  device.synchronize();
}

Executor::~Executor() = default;

StepStats Executor::run(int64_t step, const Reader& feeds, bool update) {
  StepStats stats;
  const Reader with_step = [&](const std::string& name, const Box& box) {
    return name == kStepInput ? Array(DType::kInt64, {}, {static_cast<double>(step)})
                              : feeds(name, box);
  };
  {
    const Timer timer(stats.data_wait_ms);
    for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
      if (state_->stage.ports[p].kind == PortKind::kFeed) state_->write_port(p, with_step);
    }
  }
  {
    const Timer timer(stats.compute_ms);
    state_->run(state_->program.gradients(), stats);
    if (update) state_->run(state_->program.update(), stats);
    state_->device.synchronize();
  }
  stats.compute_ms -= stats.comm_wait_ms;
  return stats;
}

void Executor::read(PortKind kind, const std::function<void(Piece)>& take, std::string_view name) {
  const Holder holder{state_->rank, 0};
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (port.kind != kind || (!name.empty() && port.name != name) ||
        !is_first_replica(port.layout, holder.rank))
      continue;
    const std::vector<ShardBox> boxes = shard_boxes(port.layout, holder);
    if (boxes.empty()) continue;
    Array shard(port.dtype, local_shape(port.layout, holder));
    state_->device.download(shard.bytes(), state_->program.port_address(p, 0));
    if (boxes.size() == 1) {
      take({port.name, global_shape(port.layout), boxes[0].global, std::move(shard)});
      continue;
    }
    for (const ShardBox& box : boxes)
      take({port.name, global_shape(port.layout), box.global, shard.slice(box.local)});
  }
}

std::vector<Piece> Executor::read(PortKind kind, std::string_view name) {
  std::vector<Piece> pieces;
  read(
      kind, [&](Piece piece) { pieces.push_back(std::move(piece)); }, name);
  return pieces;
}

void Executor::write(std::string_view name, const Reader& reader) {
  for (size_t p = 0; p < state_->stage.ports.size(); ++p) {
    const Port& port = state_->stage.ports[p];
    if (port.name == name && (port.kind == PortKind::kParameter || port.kind == PortKind::kState))
      state_->write_port(p, reader);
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

void assemble(const std::vector<Piece>& pieces, Arrays& arrays) {
  for (const Piece& piece : pieces) {
    arrays.try_emplace(piece.name, piece.data.dtype(), piece.shape)
        .first->second.assign(piece.box, piece.data);
  }
}

}  // namespace shardwright::internal
