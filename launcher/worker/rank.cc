#include "launcher/worker/rank.h"

#include <fmt/format.h>

#include <utility>

#include "comm/transports.h"
#include "core/base/boxes.h"
#include "core/base/error.h"
#include "core/io/nvidia_libraries.h"
#include "core/io/types_proto.h"
#include "kernels/devices.h"
#include "launcher/os/host.h"
#include "launcher/rpc/wire.h"
#include "launcher/worker/checkup.h"
#include "launcher/worker/gpus.h"
#include "launcher/worker/step_outbox.h"
#include "launcher/worker/worker_log.h"
#include "parallel/plan/plan_proto.h"
#include "parallel/plan/step_outputs.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {
namespace {

using Command = rpc::Command;

// A trial load reads a checkpoint in slabs of about this many elements, each of which counts as
// progress.
constexpr int64_t kTrialElements = int64_t{1} << 24;

// When such a command throws, the rank can go on, and the other ranks are not waiting for it.
bool may_be_declined(const Command& command) {
  return command.has_load_evaluation() || command.has_use_data() || command.has_save() ||
         command.restore().trial() || command.restore().replaceable();
}

PortKind port_kind(Command::Read::Ports ports) {
  return ports == Command::Read::PARAMETERS  ? PortKind::kParameter
         : ports == Command::Read::GRADIENTS ? PortKind::kGradient
                                             : PortKind::kOutput;
}

// A rank's vote before each step of a grant. The ranks take the maximum, so a later value in this
// list takes precedence.
enum Vote : uint8_t { kGoOn, kSkipped, kUnreadable, kEnd };

// This rank could not read a step's data, and every rank has left that step out.
class Unreadable : public Error {
 public:
  using Error::Error;
};

rpc::StepMetrics metrics_of(int64_t step, const StepStats& stats) {
  rpc::StepMetrics metrics;
  metrics.set_step(step);
  metrics.set_compute_ms(stats.compute_ms);
  metrics.set_comm_wait_ms(stats.comm_wait_ms);
  metrics.set_data_wait_ms(stats.data_wait_ms);
  metrics.set_matrix_flops(stats.matrix_flops);
  metrics.set_bytes_sent(stats.bytes_sent);
  return metrics;
}

}  // namespace

void Rank::obey(const Command& command, std::string_view attachment) {
  enter(ActivityKind::kIdle);  // Even a command that is not answered is progress.
  for (const rpc::SmallTensor& tensor : command.tensors())
    received_[tensor.piece().name()] = make_piece(tensor.piece(), tensor.data());
  if (command.has_tensor()) {
    received_[command.tensor().name()] = make_piece(command.tensor(), attachment);
    return;
  }
  if (command.has_forget()) {
    evaluations_.erase(command.forget().plan());
    return;
  }
  if (command.save().background()) return save_apart(command.save());
  rpc::Report answer;
  answer.mutable_done();
  std::string why_not;
  try {
    carry_out(command, attachment, answer);
  } catch (const Error& error) {
    if (!may_be_declined(command) && dynamic_cast<const Unreadable*>(&error) == nullptr) throw;
    why_not = error.what();
    note("declined a command: " + why_not);
    answer.mutable_done()->set_declined(true);
    answer.mutable_done()->set_bad_input(dynamic_cast<const ValueError*>(&error) != nullptr);
  }
  if (command.has_step() || command.has_grant())
    *answer.mutable_done()->mutable_timing() = gauges_.timing();
  received_.clear();
  enter(ActivityKind::kIdle);
  client_stream_.send(answer, why_not);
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
    case Command::kLoadEvaluation:
      return load_evaluation(command.load_evaluation().plan(), attachment);
    case Command::kUseData:
      enter(ActivityKind::kReadingData);
      data_.emplace(open_data(load_source(command.use_data())));
      return;
    case Command::kWrite:
      return write(command.write());
    case Command::kStep:
      return step(command.step(), answer);
    case Command::kGrant:
      return run_grant(command.grant());
    case Command::kRead:
      return read(command.read());
    case Command::kSave:
      enter(ActivityKind::kSaving);
      save(command.save().folder(), [&](const auto& take) { executor().read_share(take); });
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
  enter(ActivityKind::kCompiling);
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  if (position_.ranks != plan->ranks()) {
    throw PlanError(fmt::format("the plan has {} ranks, not {}", plan->ranks(), position_.ranks));
  }
  require_devices({plan->device, !position_.device_by_default}, position_.siblings);
  plan_ = std::move(plan);
  if (position_.rank == 0 && plan_->device == DeviceKind::kCuda && plan_->ranks() > 1) {
    answer.mutable_done()->set_nccl_id(make_nccl_id());
  }
  note(fmt::format("checked the plan; its arena is {} bytes",
                   plan_->program_of(position_.rank).arena_bytes));
}

void Rank::connect(bool cuda, int threads, const std::string& nccl_id) {
  enter(ActivityKind::kConnecting);
  const int gpu = cuda ? gpu_of(position_.local_rank, cuda_device_count()) : 0;
  device_ = cuda ? make_cuda_device(gpu) : make_cpu_device(threads);
  std::unique_ptr<Communicator> communicator =
      position_.ranks == 1 ? std::move(make_local_communicators(1)[0])
      : cuda ? make_nccl_communicator(nccl_id, position_.rank, position_.ranks, *device_)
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
                              : threads_per_worker(position_.siblings, start.on_machine()),
          start.nccl_id());
  executor_.emplace(plan_, *device_, *communicator_, gauges_.activity());
  gauges_.set_arena_bytes(plan_->program_of(position_.rank).arena_bytes);
  note("ready");
}

void Rank::load_evaluation(int number, std::string_view bytes) {
  enter(ActivityKind::kCompiling);
  auto plan = std::make_shared<const PlanData>(parse_plan(bytes));
  check_plan(*plan);
  evaluations_.try_emplace(number, std::move(plan), executor());
  note(fmt::format("compiled evaluation plan {}", number));
}

void Rank::write(const Command::Write& write) {
  Executor& target = executor(write.plan());
  for (const auto& [name, piece] : received_) target.write(name, received());
  for (const Command::Write::File& file : write.files()) {
    Gauges::DiskWork work(gauges_, ActivityKind::kLoading, file.path());
    target.write(file.name(),
                 work.watched(read_from(FileValue{file.path(),
                                                  file.offset(),
                                                  kStoredDTypes.load(file.dtype()),
                                                  {file.shape().begin(), file.shape().end()},
                                                  file.transposed()})));
  }
}

void Rank::step(const Command::Step& step, rpc::Report& answer) {
  if (step.reads_files() && !data_) throw Error("the coordinator named no data for its steps");
  const Clock::time_point began = Clock::now();
  StepStats stats;
  executor(step.plan())
      .feed(step.step(), step.reads_files() && data_ ? data_->reader(step.step()) : received(),
            stats);
  *answer.mutable_done()->mutable_outcome() = run_fed(step, std::move(stats), began);
}

// Each rank reads its data, and then one all-reduce of a number settles whether the step is run.
// That is how a hold, which one rank hears, or a file that one rank cannot read, ends the grant at
// the same step everywhere. It also tells the others that the reporting rank's last step was bad.
void Rank::run_grant(const Command::Grant& grant) {
  if (!data_) throw Error("the coordinator named no data for its steps");
  const bool has_scalars = position_.rank == reporting_rank(*plan_);
  std::optional<StepOutbox> outbox;
  if (has_scalars || grant.profile()) outbox.emplace(client_stream_);
  Command::Step step;
  step.set_update(true);
  step.set_reads_files(true);
  step.set_lr(-1);
  step.set_profile(grant.profile());
  step.set_updates_done(grant.updates_done());
  int64_t bad_in_a_row = grant.bad_in_a_row();
  Vote vote = kGoOn;
  for (int64_t number = grant.first(); number <= grant.last(); ++number) {
    const Clock::time_point began = Clock::now();
    StepStats stats;
    std::optional<std::string> unreadable;
    try {
      executor().feed(number, data_->reader(number), stats);
    } catch (const Error& error) {
      unreadable = error.what();
    }
    if (held_grant_ == grant.number()) vote = kEnd;
    const int32_t agreed =
        executor().agree(number, std::max(vote, unreadable ? kUnreadable : kGoOn), stats);
    if (agreed > kSkipped) {
      gauges_.activity()->set_step(number - 1);
      if (agreed == kUnreadable && unreadable) throw Unreadable(*unreadable);
      return;
    }
    if (number > grant.first() && agreed == kGoOn) step.set_updates_done(step.updates_done() + 1);

    step.set_step(number);
    rpc::Report::Outcome outcome = run_fed(step, std::move(stats), began);
    if (has_scalars) {
      bad_in_a_row = outcome.updated() ? 0 : bad_in_a_row + 1;
      vote = outcome.updated() ? kGoOn : bad_in_a_row > grant.skip_bad_steps() ? kEnd : kSkipped;
    }
    if (outbox) outbox->add(std::move(outcome));
  }
}

rpc::Report::Outcome Rank::run_fed(const Command::Step& step, StepStats stats,
                                   Clock::time_point began) {
  static const PortNames kScalars = {std::string(kLossOutput), std::string(kGradNormOutput),
                                     std::string(kLearningRateOutput), std::string(kUpdatedOutput)};
  Executor& runner = executor(step.plan());
  const bool trains = step.plan() == 0 && step.update();
  const bool traced = trains && gauges_.is_traced(step.step());
  const auto began_by_wall = Gauges::WallClock::now() - (Clock::now() - began);
  const double agreeing_ms = stats.comm_wait_ms;
  RunOptions options{.update = step.update(),
                     .lr = step.lr() < 0 ? std::nullopt : std::optional(step.lr()),
                     .profile = step.profile() || traced,
                     .updates_done = step.updates_done()};
  // Only a GPU worker reads the next batch during the step. A CPU worker has no cores to spare for
  // that.
  if (step.reads_files() && data_ && trains && device_->kind() == DeviceKind::kCuda)
    options.meanwhile = [data = &*data_] { data->read_next(); };
  runner.run_fed(step.step(), options, stats);

  rpc::Report::Outcome outcome;
  rpc::StepMetrics metrics = metrics_of(step.step(), stats);
  for (const Piece& piece : runner.read(PortKind::kOutput, kScalars)) {
    const double value = piece.data.get(0);
    if (piece.name == kUpdatedOutput) {
      outcome.set_updated(trains && value != 0);
      continue;
    }
    if (piece.name == kLossOutput) outcome.set_loss(value);
    if (piece.name == kGradNormOutput) outcome.set_grad_norm(value);
    if (piece.name == kLearningRateOutput) outcome.set_lr(value);
    (*metrics.mutable_scalars())[piece.name.substr(1)] = value;  // Without its "$".
  }
  if (trains) gauges_.add_step(std::move(metrics));
  if (traced)
    gauges_.add_to_trace(step.step(), began_by_wall, agreeing_ms, stats, *plan_, position_.rank);
  // Send a heartbeat after the first step, so that the status has every rank's figures at once.
  if (trains && !std::exchange(has_trained_, true)) client_stream_.send(gauges_.heartbeat());

  outcome.set_step(step.step());
  if (step.profile() || !step.reads_files()) {
    if (!step.profile()) stats.call_ms.clear();
    *outcome.mutable_stats() = store_stats(stats);
    outcome.mutable_stats()->set_peak_resident_bytes(peak_resident_bytes());
  }
  outcome.set_seconds(Seconds(Clock::now() - began).count());
  outcome.set_ended_unix_seconds(Seconds(Gauges::WallClock::now().time_since_epoch()).count());
  return outcome;
}

void Rank::save(const std::string& folder, const PieceSource& pieces) {
  Gauges::DiskWork work(gauges_, ActivityKind::kSaving, folder);
  save_rank(
      folder, position_.rank,
      [&](const auto& take) {
        pieces([&](Piece piece) {
          take(std::move(piece));
          work.advance();
        });
      },
      untrained_names(*plan_));
}

void Rank::read(const Command::Read& read) {
  const auto send = [&](const Piece& piece) {
    rpc::Report report;
    *report.mutable_piece() = piece_header(piece.name, piece.data.dtype(), piece.shape, piece.box);
    client_stream_.send(report, as_text(piece.data.bytes()));
  };
  executor(read.plan())
      .read(port_kind(read.ports()), send, PortNames(read.names().begin(), read.names().end()));
}

void Rank::save_apart(const Command::Save& save) {
  const auto write = [this, folder = save.folder()](const PieceSource& pieces) {
    std::string why_not;
    try {
      this->save(folder, pieces);
    } catch (const std::exception& error) {
      why_not = error.what();
    }
    note(why_not.empty() ? "saved its share of " + folder : "could not save: " + why_not);
    gauges_.set_writing_checkpoint(false);
    rpc::Report report;
    report.mutable_saved();
    client_stream_.send(report, why_not);
  };
  enter(ActivityKind::kSaving);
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
  enter(ActivityKind::kIdle);
}

void Rank::restore(const Command::Restore& restore) {
  enter(ActivityKind::kLoading);
  Gauges::DiskWork work(gauges_, ActivityKind::kLoading, restore.folder());
  Checkpoint checkpoint(restore.folder());
  if (restore.with_state() && plan_) checkpoint.require_finite(untrained_names(*plan_));
  const Reader read = work.watched(checkpoint.reader());
  std::set<std::string> written;
  const auto take = [&](const std::string& name, const Box& box) {
    if (restore.trial()) {
      for (const Box& slab : slabs_of(box, kTrialElements)) read(name, slab);
    } else if (written.insert(name).second) {
      executor().write(name, read);
    }
  };
  executor().for_each_box(PortKind::kParameter, take);
  if (restore.with_state()) executor().for_each_box(PortKind::kState, take);
  if (!restore.trial()) note("loaded its share of " + restore.folder());
}

void Rank::examine(bool cuda, rpc::Report& answer) {
  if (!cuda) require_devices({DeviceKind::kCpu, !position_.device_by_default}, position_.siblings);
  rpc::Report::Done& done = *answer.mutable_done();
  bool usable = true;
  for (const auto& [name, value] : host_facts(cuda)) {
    (*done.mutable_facts())[name] = value;
    usable = usable && !value.starts_with(kUnusable);
  }
  if (cuda && usable && position_.rank == 0 && position_.ranks > 1)
    done.set_nccl_id(make_nccl_id());
}

void Rank::measure(const Command::Measure& measure, rpc::Report& answer) {
  constexpr int64_t kMostBytes = int64_t{1} << 30;
  if (plan_ || measure.bytes() < 0 || measure.bytes() > kMostBytes)
    throw Error("a worker measures at most 1 GiB, and only while it has no plan");
  if (!device_) connect(measure.cuda(), 1, measure.nccl_id());
  measured_groups_.emplace_back(measure.group().begin(), measure.group().end());
  enter(ActivityKind::kConnecting);
  communicator_->connect(measured_groups_);
  if (measure.group_size() == 1) return;
  enter(ActivityKind::kCommunicating);
  answer.mutable_done()->set_seconds(time_all_reduce(*device_, *communicator_,
                                                     static_cast<int>(measured_groups_.size()) - 1,
                                                     measure.group_size(), measure.bytes()));
}

Executor& Rank::executor(int plan) {
  if (!executor_) throw Error("the coordinator sent work before it started this worker");
  if (plan == 0) return *executor_;
  const auto evaluation = evaluations_.find(plan);
  if (evaluation == evaluations_.end())
    throw Error(fmt::format("this worker has no plan {}", plan));
  return evaluation->second;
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
