#include "launcher/rank.h"

#include <fmt/format.h>

#include "comm/transports.h"
#include "core/error.h"
#include "kernels/devices.h"
#include "launcher/gpus.h"
#include "launcher/host.h"
#include "launcher/wire.h"
#include "launcher/worker_log.h"
#include "parallel/plan_proto.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {
namespace {

using Command = rpc::Command;

// Such a command leaves the rank as it was when it throws, and the other ranks not waiting for it.
bool may_be_declined(const Command& command) {
  return command.has_load_side() || command.has_use_data() || command.has_save() ||
         command.restore().trial();
}

PortKind port_kind(Command::Read::Ports ports) {
  return ports == Command::Read::PARAMETERS  ? PortKind::kParameter
         : ports == Command::Read::GRADIENTS ? PortKind::kGradient
                                             : PortKind::kOutput;
}

}  // namespace

void Rank::obey(const Command& command, std::string_view attachment) {
  for (const rpc::SmallTensor& tensor : command.tensors())
    received_[tensor.piece().name()] = make_piece(tensor.piece(), tensor.data());
  if (command.has_tensor()) {
    received_[command.tensor().name()] = make_piece(command.tensor(), attachment);
    return;
  }
  if (command.has_forget()) {
    sides_.erase(command.forget().plan());
    return;
  }
  rpc::Report answer;
  answer.mutable_done();
  std::string why_not;
  try {
    carry_out(command, attachment, answer);
  } catch (const Error& error) {
    if (!may_be_declined(command)) throw;
    why_not = error.what();
    note("declined a command: " + why_not);
    answer.mutable_done()->set_declined(true);
    answer.mutable_done()->set_bad_input(dynamic_cast<const ValueError*>(&error) != nullptr);
  }
  received_.clear();
  uplink_.send(answer, why_not);
}

void Rank::carry_out(const Command& command, std::string_view attachment, rpc::Report& answer) {
  switch (command.kind_case()) {
    case Command::kLoad:
      return load(attachment, answer);
    case Command::kStart:
      return start(command.start().threads(), command.start().nccl_id());
    case Command::kLoadSide:
      return load_side(command.load_side().plan(), attachment);
    case Command::kUseData:
      data_ = open_data(load_source(command.use_data()));
      return;
    case Command::kWrite:
      return write(command.write().plan());
    case Command::kStep:
      return step(command.step(), answer);
    case Command::kRead:
      return read(command.read());
    case Command::kSave:
      save_rank(command.save().folder(), rank_, executor());
      return note("saved its share of " + command.save().folder());
    case Command::kRestore:
      return restore(command.restore());
    default:
      throw Error("the coordinator sent a command that this worker does not know");
  }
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
  device_ = cuda ? make_cuda_device(gpu_of(rank_)) : make_cpu_device(threads);
  if (ranks == 1) {
    communicator_ = std::move(make_local_communicators(1)[0]);
  } else {
    communicator_ =
        cuda ? make_nccl_communicator(nccl_id, rank_, ranks, *device_) : make_mpi_communicator();
  }
  executor_.emplace(plan_, *device_, *communicator_);
  note(cuda ? fmt::format("ready, on GPU {}", gpu_of(rank_))
            : fmt::format("ready, on {} thread(s)", threads));
}

void Rank::load_side(int number, std::string_view bytes) {
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  sides_.try_emplace(number, std::move(plan), executor());
  note(fmt::format("compiled side plan {}", number));
}

void Rank::write(int plan) {
  for (const auto& [name, piece] : received_) executor(plan).write(name, received());
}

void Rank::step(const Command::Step& step, rpc::Report& answer) {
  static const PortNames kScalars = {std::string(kLossOutput), std::string(kGradNormOutput),
                                     std::string(kLearningRateOutput)};
  if (step.reads_files() && !data_) throw Error("the coordinator named no data for its steps");
  Executor& runner = executor(step.plan());
  const RunOptions options{step.update(), step.lr() < 0 ? std::nullopt : std::optional(step.lr()),
                           step.profile()};
  const StepStats stats =
      runner.run(step.step(), step.reads_files() ? data_(step.step()) : received(), options);
  rpc::Report::Done& done = *answer.mutable_done();
  for (const Piece& piece : runner.read(PortKind::kOutput, kScalars))
    (*done.mutable_scalars())[piece.name] = piece.data.get(0);
  done.set_compute_ms(stats.compute_ms);
  done.set_comm_wait_ms(stats.comm_wait_ms);
  done.set_data_wait_ms(stats.data_wait_ms);
  done.set_matrix_flops(stats.matrix_flops);
  done.set_bytes_sent(stats.bytes_sent);
  done.mutable_call_ms()->Add(stats.call_ms.begin(), stats.call_ms.end());
  done.set_peak_resident_bytes(peak_resident_bytes());
}

void Rank::read(const Command::Read& read) {
  const auto send = [&](const Piece& piece) {
    rpc::Report report;
    *report.mutable_piece() = piece_header(piece.name, piece.data.dtype(), piece.shape, piece.box);
    uplink_.send(report, as_text(piece.data.bytes()));
  };
  executor(read.plan())
      .read(port_kind(read.ports()), send, PortNames(read.names().begin(), read.names().end()));
}

void Rank::restore(const Command::Restore& restore) {
  Checkpoint checkpoint(restore.folder());
  std::set<std::string> written;
  const auto take = [&](const std::string& name, const Box& box) {
    if (restore.trial()) {
      checkpoint.read(name, box);
    } else if (written.insert(name).second) {
      executor().write(name, checkpoint.reader());
    }
  };
  executor().for_each_box(PortKind::kParameter, take);
  if (restore.with_state()) executor().for_each_box(PortKind::kState, take);
  if (!restore.trial()) note("loaded its share of " + restore.folder());
}

Executor& Rank::executor(int plan) {
  if (!executor_) throw Error("the coordinator sent work before it started this worker");
  if (plan == 0) return *executor_;
  const auto side = sides_.find(plan);
  if (side == sides_.end()) throw Error(fmt::format("this worker has no plan {}", plan));
  return side->second;
}

Reader Rank::received() const {
  return [this](const std::string& name, Box box) {
    const auto found = received_.find(name);
    if (found == received_.end() || found->second.box.size() != box.size())
      throw Error(fmt::format("the coordinator did not send \"{}\"", name));
    const Piece& piece = found->second;
    for (size_t d = 0; d < box.size(); ++d)
      box[d] = {box[d].begin - piece.box[d].begin, box[d].end - piece.box[d].begin};
    return piece.data.slice(box);
  };
}

}  // namespace shardwright::internal
