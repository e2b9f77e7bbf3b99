#include "launcher/rank.h"

#include <fmt/format.h>

#include "comm/transports.h"
#include "core/error.h"
#include "kernels/devices.h"
#include "launcher/host.h"
#include "launcher/wire.h"
#include "launcher/worker_log.h"
#include "parallel/plan_proto.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {
namespace {

using Command = rpc::Command;

DataOptions data_options(const Command::UseData& use) {
  return {.paths = {use.paths().begin(), use.paths().end()},
          .vocab = use.vocab(),
          .seq = use.seq(),
          .batch = use.batch(),
          .seed = use.seed()};
}

PortKind port_kind(Command::Read::Ports ports) {
  return ports == Command::Read::PARAMETERS  ? PortKind::kParameter
         : ports == Command::Read::GRADIENTS ? PortKind::kGradient
                                             : PortKind::kOutput;
}

}  // namespace

void Rank::obey(const Command& command, std::string_view attachment) {
  rpc::Report answer;
  answer.mutable_done();
  switch (command.kind_case()) {
    case Command::kTensor:
      received_[command.tensor().name()] = make_piece(command.tensor(), attachment).data;
      return;
    case Command::kLoad:
      load(attachment, answer);
      break;
    case Command::kStart:
      start(command.start().threads(), command.start().nccl_id());
      break;
    case Command::kUseData:
      data_.emplace(data_options(command.use_data()));
      break;
    case Command::kWrite:
      for (const auto& [name, value] : received_) executor().write(name, read_from(received_));
      break;
    case Command::kStep:
      step(command.step().step(), command.step().update(), answer);
      break;
    case Command::kRead:
      read(port_kind(command.read().ports()));
      break;
    case Command::kSave:
      save_rank(command.save().folder(), rank_, executor());
      note("saved its share of " + command.save().folder());
      break;
    default:
      throw Error("the coordinator sent a command that this worker does not know");
  }
  received_.clear();
  uplink_.send(answer);
}

void Rank::load(std::string_view bytes, rpc::Report& answer) {
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  if (rank_ >= plan->ranks()) {
    throw PlanError(fmt::format("the plan has only {} ranks", plan->ranks()));
  }
  plan_ = std::move(plan);
  if (rank_ == 0 && plan_->device == DeviceKind::kCuda && plan_->ranks() > 1) {
    answer.mutable_done()->set_nccl_id(make_nccl_id());
  }
  note(
      fmt::format("checked the plan; its arena is {} bytes", plan_->program_of(rank_).arena_bytes));
}

void Rank::start(int threads, const std::string& nccl_id) {
  if (!plan_ || executor_) throw Error("a worker starts once, after it has loaded a plan");
  const bool cuda = plan_->device == DeviceKind::kCuda;
  const int ranks = plan_->ranks();
  device_ = cuda ? make_cuda_device(rank_) : make_cpu_device(threads);
  if (ranks == 1) {
    communicator_ = std::move(make_local_communicators(1)[0]);
  } else {
    communicator_ =
        cuda ? make_nccl_communicator(nccl_id, rank_, ranks, *device_) : make_mpi_communicator();
  }
  executor_.emplace(plan_, *device_, *communicator_);
  note(cuda ? fmt::format("ready, on GPU {}", rank_)
            : fmt::format("ready, on {} thread(s)", threads));
}

void Rank::step(int64_t step, bool update, rpc::Report& answer) {
  const StepStats stats = executor().run(
      step, data_ && received_.empty() ? data_->reader(step) : read_from(received_), update);
  rpc::Report::Done& done = *answer.mutable_done();
  for (const std::string_view name : {kLossOutput, kGradNormOutput, kLearningRateOutput}) {
    for (const Piece& piece : executor().read(PortKind::kOutput, name)) {
      (*done.mutable_scalars())[piece.name] = piece.data.get(0);
    }
  }
  done.set_compute_ms(stats.compute_ms);
  done.set_comm_wait_ms(stats.comm_wait_ms);
  done.set_data_wait_ms(stats.data_wait_ms);
  done.set_matrix_flops(stats.matrix_flops);
  done.set_bytes_sent(stats.bytes_sent);
  done.set_peak_resident_bytes(peak_resident_bytes());
}

void Rank::read(PortKind kind) {
  executor().read(kind, [&](const Piece& piece) {
    rpc::Report report;
    *report.mutable_piece() = piece_header(piece.name, piece.data.dtype(), piece.shape, piece.box);
    uplink_.send(report, as_text(piece.data.bytes()));
  });
}

Executor& Rank::executor() {
  if (!executor_) throw Error("the coordinator sent work before it started this worker");
  return *executor_;
}

}  // namespace shardwright::internal
