#include "launcher/worker/rank.h"

#include <fmt/format.h>

#include "comm/transports.h"
#include "core/error.h"
#include "core/nvidia_libraries.h"
#include "core/types_proto.h"
#include "kernels/devices.h"
#include "launcher/host.h"
#include "launcher/rpc/wire.h"
#include "launcher/worker/checkup.h"
#include "launcher/worker/gpus.h"
#include "launcher/worker/worker_log.h"
#include "parallel/plan_proto.h"
#include "runtime/checkpoint.h"

namespace shardwright::internal {
namespace {

using Command = rpc::Command;

// When such a command throws, the rank can go on, and the other ranks are not waiting for it.
bool may_be_declined(const Command& command) {
  return command.has_load_side() || command.has_use_data() || command.has_save() ||
         command.restore().trial() || command.restore().replaceable();
}

PortKind port_kind(Command::Read::Ports ports) {
  return ports == Command::Read::PARAMETERS  ? PortKind::kParameter
         : ports == Command::Read::GRADIENTS ? PortKind::kGradient
                                             : PortKind::kOutput;
}

rpc::StepMetrics metrics_of(int64_t step, const rpc::Report::Done& done) {
  rpc::StepMetrics metrics;
  metrics.set_step(step);
  metrics.set_compute_ms(done.compute_ms());
  metrics.set_comm_wait_ms(done.comm_wait_ms());
  metrics.set_data_wait_ms(done.data_wait_ms());
  metrics.set_matrix_flops(done.matrix_flops());
  metrics.set_bytes_sent(done.bytes_sent());
  for (const auto& [name, value] : done.scalars())
    (*metrics.mutable_scalars())[name.substr(1)] = value;  // Without its "$".
  return metrics;
}

}  // namespace

void Rank::obey(const Command& command, std::string_view attachment) {
  enter(Doing::kIdle);  // Even a command that is not answered is progress.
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
  if (command.save().background()) return save_apart(command.save());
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
  enter(Doing::kIdle);
  uplink_.send(answer, why_not);
}

void Rank::abort() {
  const std::lock_guard lock(connecting_);
  if (communicator_ && device_->kind() == DeviceKind::kCuda) communicator_->abort();
}

void Rank::carry_out(const Command& command, std::string_view attachment, rpc::Report& answer) {
  switch (command.kind_case()) {
    case Command::kLoad:
      return load(attachment, answer);
    case Command::kStart:
      return start(command.start());
    case Command::kLoadSide:
      return load_side(command.load_side().plan(), attachment);
    case Command::kUseData:
      enter(Doing::kReadingData);
      data_.emplace(open_data(load_source(command.use_data())));
      return;
    case Command::kWrite:
      return write(command.write());
    case Command::kStep:
      return step(command.step(), answer);
    case Command::kRead:
      return read(command.read());
    case Command::kSave:
      enter(Doing::kSaving);
      save_rank(command.save().folder(), seat_.rank, executor());
      return note("saved its share of " + command.save().folder());
    case Command::kRestore:
      return restore(command.restore());
    case Command::kExamine:
      return examine(command.examine().cuda(), answer);
    case Command::kMeasure:
      return measure(command.measure(), answer);
    default:
      throw Error("the coordinator sent a command that this worker does not know");
  }
}

void Rank::load(std::string_view bytes, rpc::Report& answer) {
  enter(Doing::kCompiling);
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  if (seat_.ranks != plan->ranks()) {
    throw PlanError(fmt::format("the plan has {} ranks, not {}", plan->ranks(), seat_.ranks));
  }
  require_devices({plan->device, !seat_.device_by_default}, seat_.siblings);
  plan_ = std::move(plan);
  if (seat_.rank == 0 && plan_->device == DeviceKind::kCuda && plan_->ranks() > 1) {
    answer.mutable_done()->set_nccl_id(make_nccl_id());
  }
  note(fmt::format("checked the plan; its arena is {} bytes",
                   plan_->program_of(seat_.rank).arena_bytes));
}

void Rank::connect(bool cuda, int threads, const std::string& nccl_id) {
  enter(Doing::kConnecting);
  const int gpu = cuda ? gpu_of(seat_.local_rank, cuda_device_count()) : 0;
  device_ = cuda ? make_cuda_device(gpu) : make_cpu_device(threads);
  std::unique_ptr<Communicator> communicator =
      seat_.ranks == 1 ? std::move(make_local_communicators(1)[0])
      : cuda           ? make_nccl_communicator(nccl_id, seat_.rank, seat_.ranks, *device_)
                       : make_mpi_communicator();
  note(cuda ? fmt::format("uses GPU {}", gpu) : fmt::format("uses {} thread(s)", threads));
  for (const auto& [name, where] : describe_nvidia_libraries()) note(name + " is " + where);
  const std::lock_guard lock(connecting_);
  communicator_ = std::move(communicator);
}

void Rank::start(const Command::Start& start) {
  if (!plan_ || device_) throw Error("a worker starts once, after it has loaded a plan");
  connect(plan_->device == DeviceKind::kCuda,
          start.threads() > 0 ? start.threads()
                              : threads_per_worker(seat_.siblings, start.on_machine()),
          start.nccl_id());
  executor_.emplace(plan_, *device_, *communicator_, gauges_.activity());
  gauges_.set_arena_bytes(plan_->program_of(seat_.rank).arena_bytes);
  note("ready");
}

void Rank::load_side(int number, std::string_view bytes) {
  enter(Doing::kCompiling);
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  sides_.try_emplace(number, std::move(plan), executor());
  note(fmt::format("compiled side plan {}", number));
}

void Rank::write(const Command::Write& write) {
  Executor& target = executor(write.plan());
  for (const auto& [name, piece] : received_) target.write(name, received());
  for (const Command::Write::File& file : write.files()) {
    target.write(file.name(), read_from(FileValue{file.path(),
                                                  file.offset(),
                                                  kStoredDTypes.load(file.dtype()),
                                                  {file.shape().begin(), file.shape().end()},
                                                  file.transposed()}));
  }
}

void Rank::step(const Command::Step& step, rpc::Report& answer) {
  static const PortNames kScalars = {std::string(kLossOutput), std::string(kGradNormOutput),
                                     std::string(kLearningRateOutput)};
  if (step.reads_files() && !data_) throw Error("the coordinator named no data for its steps");
  Executor& runner = executor(step.plan());
  const bool trains = step.plan() == 0 && step.update();
  const bool traced = trains && gauges_.is_traced(step.step());
  const auto began = Gauges::WallClock::now();
  RunOptions options{step.update(), step.lr() < 0 ? std::nullopt : std::optional(step.lr()),
                     step.profile() || traced};
  ReadAhead* data = step.reads_files() && data_ ? &*data_ : nullptr;
  // A CPU has done the step by then, and has no cores to spare.
  if (data != nullptr && trains && device_->kind() == DeviceKind::kCuda)
    options.meanwhile = [data] { data->read_next(); };
  const StepStats stats =
      runner.run(step.step(), data != nullptr ? data->reader(step.step()) : received(), options);
  rpc::Report::Done& done = *answer.mutable_done();
  for (const Piece& piece : runner.read(PortKind::kOutput, kScalars))
    (*done.mutable_scalars())[piece.name] = piece.data.get(0);
  done.set_compute_ms(stats.compute_ms);
  done.set_comm_wait_ms(stats.comm_wait_ms);
  done.set_data_wait_ms(stats.data_wait_ms);
  done.set_matrix_flops(stats.matrix_flops);
  done.set_bytes_sent(stats.bytes_sent);
  if (step.profile()) done.mutable_call_ms()->Add(stats.call_ms.begin(), stats.call_ms.end());
  done.set_peak_resident_bytes(peak_resident_bytes());
  if (trains) gauges_.add_step(metrics_of(step.step(), done));
  if (traced) gauges_.add_to_trace(step.step(), began, stats, *plan_, seat_.rank);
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

void Rank::save_apart(const Command::Save& save) {
  const auto write = [this, folder = save.folder()](const PieceSource& pieces) {
    std::string why_not;
    try {
      save_rank(folder, seat_.rank, pieces);
    } catch (const std::exception& error) {
      why_not = error.what();
    }
    note(why_not.empty() ? "saved its share of " + folder : "could not save: " + why_not);
    gauges_.set_writing_checkpoint(false);
    rpc::Report report;
    report.mutable_saved();
    uplink_.send(report, why_not);
  };
  enter(Doing::kSaving);
  if (saving_.valid()) saving_.get();
  gauges_.set_writing_checkpoint(true);
  if (save.copy()) {
    std::vector<Piece> copies;
    executor().read_share([&](Piece piece) { copies.push_back(std::move(piece)); });
    saving_ = std::async(std::launch::async, [write, copies = std::move(copies)]() mutable {
      std::vector<Piece> own = std::move(copies);
      write([&](const auto& take) {
        for (Piece& piece : own) take(std::move(piece));
      });
    });
  } else {
    write([&](const auto& take) { executor().read_share(take); });
  }
  enter(Doing::kIdle);
}

void Rank::restore(const Command::Restore& restore) {
  enter(Doing::kLoading);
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

void Rank::examine(bool cuda, rpc::Report& answer) {
  if (!cuda) require_devices({DeviceKind::kCpu, !seat_.device_by_default}, seat_.siblings);
  rpc::Report::Done& done = *answer.mutable_done();
  bool usable = true;
  for (const auto& [name, value] : host_facts(cuda)) {
    (*done.mutable_facts())[name] = value;
    usable = usable && !value.starts_with(kUnusable);
  }
  if (cuda && usable && seat_.rank == 0 && seat_.ranks > 1) done.set_nccl_id(make_nccl_id());
}

void Rank::measure(const Command::Measure& measure, rpc::Report& answer) {
  constexpr int64_t kMostBytes = int64_t{1} << 30;
  if (plan_ || measure.bytes() < 0 || measure.bytes() > kMostBytes)
    throw Error("a worker measures at most 1 GiB, and only while it has no plan");
  if (!device_) connect(measure.cuda(), 1, measure.nccl_id());
  measured_groups_.emplace_back(measure.group().begin(), measure.group().end());
  enter(Doing::kConnecting);
  communicator_->connect(measured_groups_);
  if (measure.group_size() == 1) return;
  enter(Doing::kCommunicating);
  answer.mutable_done()->set_seconds(time_all_reduce(*device_, *communicator_,
                                                     static_cast<int>(measured_groups_.size()) - 1,
                                                     measure.group_size(), measure.bytes()));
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
