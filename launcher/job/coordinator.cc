#include "launcher/job/coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/error.h"
#include "core/io/types_proto.h"
#include "launcher/os/host.h"
#include "launcher/rpc/wire.h"
#include "parallel/plan/plan_proto.h"
#include "parallel/plan/step_outputs.h"

namespace shardwright::internal {
namespace {

// Tensors of up to this size in all go inside their command, so that a small step is one message.
constexpr size_t kRidingBytes = size_t{128} << 10;
// A worker buffers tensors until a Write command, so one is sent after about this many bytes.
constexpr size_t kWriteBytes = size_t{64} << 20;

// Workers get a long grant in parts, which bounds the reports that can pile up unread to about
// 30 MB. A profiled step's are larger, and come from every rank.
constexpr int64_t kMostStepsAhead = int64_t{1} << 18;
constexpr int64_t kMostProfiledStepsAhead = 32;

StepReport load_outcome(const rpc::Report::Outcome& outcome) {
  StepReport report{.step = outcome.step(),
                    .loss = outcome.loss(),
                    .grad_norm = outcome.grad_norm(),
                    .lr = outcome.lr(),
                    .updated = outcome.updated(),
                    .took = Seconds(outcome.seconds()),
                    .ended_unix_seconds = outcome.ended_unix_seconds()};
  if (outcome.has_stats())
    report.ranks.push_back({load_stats(outcome.stats()), outcome.stats().peak_resident_bytes()});
  return report;
}

}  // namespace

std::string describe_bad_step(const StepReport& report) {
  const char* what = !std::isfinite(report.loss)        ? "the loss"
                     : !std::isfinite(report.grad_norm) ? "the gradient norm"
                                                        : "a buffer's new value";
  return fmt::format("{} is not finite at step {} (loss {:.6g}, gradient norm {:.6g})", what,
                     report.step, report.loss, report.grad_norm);
}

void require_finite(const StepReport& report) {
  if (!report.updated) throw Error(describe_bad_step(report));
}

Coordinator::Coordinator(WorkerGroup& worker_group, std::shared_ptr<const PlanData> plan)
    : worker_group_(worker_group), reporter_(reporting_rank(*plan)) {
  const std::vector<WorkerInfo> workers = worker_group_.wait_for_workers();
  rpc::Command command;
  command.mutable_load();
  broadcast(command, serialize_plan(*plan));
  command.mutable_start()->set_nccl_id(worker_group_.receive(0).body.done().nccl_id());
  for (int rank = 1; rank < worker_group_.ranks(); ++rank) worker_group_.receive(rank);

  std::map<std::string, int> on_machine;
  for (const WorkerInfo& worker : workers) ++on_machine[worker.machine];
  for (const WorkerInfo& worker : workers) {
    command.mutable_start()->set_on_machine(on_machine[worker.machine]);
    worker_group_.send(worker.rank, command);
  }
  plans_[0] = {std::move(plan)};
  wait_for_all();
}

int Coordinator::add_evaluation_plan(std::shared_ptr<const PlanData> plan) {
  const int number = ++last_number_;
  rpc::Command command;
  command.mutable_load_evaluation()->set_plan(number);
  broadcast(command, serialize_plan(*plan));
  try {
    wait_for_all();
  } catch (const Error&) {
    if (settled()) forget(number);
    throw;
  }
  plans_[number] = {std::move(plan)};
  return number;
}

void Coordinator::forget(int evaluation_plan) {
  rpc::Command command;
  command.mutable_forget()->set_plan(evaluation_plan);
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) worker_group_.send(rank, command);
  plans_.erase(evaluation_plan);
}

void Coordinator::use_data(const DataSource& source) {
  rpc::Command command;
  *command.mutable_use_data() = store_source(source);
  broadcast(command);
  wait_for_all();
}

void Coordinator::write_given(const Ir& graph, int plan) {
  Tensors tensors;
  for (const auto& [name, value] : graph.arrays) {
    if (plan == 0 || !is_variable(graph.producer(graph.sources.at(name))))
      tensors.emplace_back(name, value.get());
  }
  write(tensors, plan);
  if (plan != 0) return;
  // The files are loaded one at a time, since each answer shows that the job is making progress.
  for (const auto& [name, value] : graph.files) {
    rpc::Command command;
    rpc::Command::Write::File& file = *command.mutable_write()->add_files();
    file.set_name(name);
    file.set_path(value.path);
    file.set_offset(value.offset);
    file.set_dtype(kStoredDTypes.store(value.dtype));
    store_numbers(value.shape, file.mutable_shape());
    file.set_transposed(value.transposed);
    broadcast(command);
    wait_for_all();
  }
}

void Coordinator::write_parameters(const Arrays& values) {
  Tensors tensors;
  for (const auto& [name, value] : values) tensors.emplace_back(name, &value);
  write(tensors, 0);
}

void Coordinator::write(const Tensors& tensors, int plan) {
  rpc::Command command;
  command.mutable_write()->set_plan(plan);
  for (auto next = tensors.begin(); next != tensors.end();) {
    Tensors batch;
    for (size_t bytes = 0; next != tensors.end() && bytes < kWriteBytes; ++next)
      bytes += batch.emplace_back(*next).second->bytes().size();
    broadcast(command, batch, plan);
    wait_for_all();
  }
}

void Coordinator::start_step(const StepRequest& request) {
  rpc::Command command;
  rpc::Command::Step& step = *command.mutable_step();
  step.set_step(request.step);
  step.set_update(request.update);
  step.set_plan(request.plan);
  step.set_reads_files(request.feeds == nullptr);
  step.set_lr(request.lr.value_or(-1));
  step.set_profile(request.profile);
  step.set_updates_done(request.updates_done.value_or(request.step - 1));
  Tensors feeds;
  if (request.feeds != nullptr) {
    for (const auto& [name, value] : *request.feeds) feeds.emplace_back(name, &value);
  }
  broadcast(command, feeds, request.plan);
}

StepReport Coordinator::finish_step() {
  StepReport report;
  std::vector<RankReport> ranks;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    StepReport own = load_outcome(worker_group_.receive(rank).body.done().outcome());
    std::ranges::move(own.ranks, std::back_inserter(ranks));
    if (rank == reporter_) report = std::move(own);
  }
  report.ranks = std::move(ranks);
  --unanswered_;
  return report;
}

void Coordinator::start_steps(Grant grant) {
  if (grant.first > grant.last) return;
  stepping_.emplace(Stepping{.grant = std::move(grant)});
  send_grant();
}

void Coordinator::send_grant() {
  const Grant& grant = stepping_->grant;
  const int64_t most = grant.profile ? kMostProfiledStepsAhead : kMostStepsAhead;
  stepping_->sent_through = grant.first + std::min(grant.last - grant.first, most - 1);
  rpc::Command command;
  rpc::Command::Grant& sent = *command.mutable_grant();
  sent.set_number(++grants_sent_);
  sent.set_first(grant.first);
  sent.set_last(stepping_->sent_through);
  sent.set_updates_done(grant.updates_done);
  sent.set_skip_bad_steps(grant.skip_bad_steps);
  sent.set_bad_in_a_row(grant.bad_in_a_row);
  sent.set_profile(grant.profile);
  broadcast(command);
}

void Coordinator::hold_if_asked() {
  if (stepping_->held || !stepping_->grant.should_end || !stepping_->grant.should_end()) return;
  stepping_->held = true;
  // Only the reporting rank is told. The others learn of it when the ranks vote before the next
  // step.
  rpc::Command command;
  command.set_hold(grants_sent_);
  worker_group_.send(reporter_, command);
}

std::variant<StepReport, Envelope<rpc::Report>> Coordinator::receive_step(int rank) {
  std::deque<StepReport>& arrived = stepping_->arrived[rank];
  while (arrived.empty()) {
    Envelope<rpc::Report> envelope = worker_group_.receive(rank, [this] { hold_if_asked(); });
    if (!envelope.body.has_stepped()) return envelope;
    for (const rpc::Report::Outcome& outcome : envelope.body.stepped().outcomes())
      arrived.push_back(load_outcome(outcome));
  }
  StepReport report = std::move(arrived.front());
  arrived.pop_front();
  return report;
}

std::optional<StepReport> Coordinator::next_step() {
  while (stepping_) {
    worker_group_.poll();
    hold_if_asked();
    auto received = receive_step(reporter_);
    StepReport* report = std::get_if<StepReport>(&received);
    if (report == nullptr) {
      end_grant(std::get<Envelope<rpc::Report>>(received));
      continue;
    }
    Grant& grant = stepping_->grant;
    if (grant.profile) {
      const RankReport own = std::exchange(report->ranks, {}).at(0);
      for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
        report->ranks.push_back(
            rank == reporter_ ? own : std::get<StepReport>(receive_step(rank)).ranks.at(0));
      }
    }
    ++grant.first;
    grant.updates_done += report->updated ? 1 : 0;
    grant.bad_in_a_row = report->updated ? 0 : grant.bad_in_a_row + 1;
    return std::move(*report);
  }
  return std::nullopt;
}

// Waits for the other ranks' answers. If the grant has more steps than were sent, sends its next
// part.
void Coordinator::end_grant(const Envelope<rpc::Report>& reporters_answer) {
  std::optional<std::string> unread;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    const Envelope<rpc::Report> answer =
        rank == reporter_ ? reporters_answer : worker_group_.receive(rank);
    if (answer.body.done().declined() && !unread) unread = on_host_of(rank) + answer.attachment;
  }
  --unanswered_;
  const auto& [grant, sent_through, held, arrived] = *stepping_;
  if (!unread && !held && grant.first > sent_through && sent_through < grant.last &&
      grant.bad_in_a_row <= grant.skip_bad_steps) {
    return send_grant();
  }
  stepping_.reset();
  if (unread) throw BadData(*unread);
}

Arrays Coordinator::read(PortKind kind, const PortNames& names, int plan) {
  using Read = rpc::Command::Read;
  rpc::Command command;
  command.mutable_read()->set_ports(kind == PortKind::kParameter  ? Read::PARAMETERS
                                    : kind == PortKind::kGradient ? Read::GRADIENTS
                                                                  : Read::OUTPUTS);
  command.mutable_read()->set_plan(plan);
  for (const std::string& name : names) command.mutable_read()->add_names(name);
  broadcast(command);
  Arrays arrays;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    for (auto envelope = worker_group_.receive(rank); envelope.body.has_piece();
         envelope = worker_group_.receive(rank)) {
      std::vector<Piece> pieces;
      pieces.push_back(make_piece(envelope.body.piece(), envelope.attachment));
      assemble(std::move(pieces), arrays);
    }
  }
  --unanswered_;
  add_empty_ports(*plans_.at(plan).data, kind, names, arrays);
  return arrays;
}

void Coordinator::save(const std::filesystem::path& folder) {
  rpc::Command command;
  command.mutable_save()->set_folder(std::filesystem::absolute(folder));
  broadcast(command);
  wait_for_all();
}

void Coordinator::start_save(const std::filesystem::path& folder, bool copy) {
  rpc::Command command;
  command.mutable_save()->set_folder(std::filesystem::absolute(folder));
  command.mutable_save()->set_background(true);
  command.mutable_save()->set_copy(copy);
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) worker_group_.send(rank, command);
}

void Coordinator::finish_save() {
  std::string first_error;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    const std::string why_not = worker_group_.receive_saved(rank);
    if (!why_not.empty() && first_error.empty())
      first_error = fmt::format("{} failed: {}", worker_group_.name_of(rank), why_not);
  }
  if (!first_error.empty()) throw Error(first_error);
}

void Coordinator::resume(const std::filesystem::path& folder) {
  rpc::Command command;
  command.mutable_restore()->set_folder(std::filesystem::absolute(folder));
  command.mutable_restore()->set_with_state(true);
  command.mutable_restore()->set_replaceable(true);
  broadcast(command);
  wait_for_all();
}

void Coordinator::restore(const std::filesystem::path& folder, bool with_state) {
  rpc::Command command;
  command.mutable_restore()->set_folder(std::filesystem::absolute(folder));
  command.mutable_restore()->set_with_state(with_state);
  for (const bool trial : {true, false}) {
    command.mutable_restore()->set_trial(trial);
    broadcast(command);
    wait_for_all();
  }
}

std::string Coordinator::on_host_of(int rank) const {
  const std::string host = worker_group_.views()[rank].info.host;
  return host == host_name() ? "" : fmt::format("on {}: ", host);
}

void Coordinator::broadcast(const rpc::Command& command, std::string_view attachment) {
  ++unanswered_;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank)
    worker_group_.send(rank, command, attachment);
}

void Coordinator::broadcast(const rpc::Command& command, const Tensors& tensors, int plan) {
  if (tensors.empty()) return broadcast(command);
  ++unanswered_;
  Loaded& loaded = plans_.at(plan);
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    if (rank == std::ssize(loaded.needs)) loaded.needs.push_back(needed_boxes(*loaded.data, rank));
    const auto& needs = loaded.needs[rank];
    rpc::Command own = command;
    size_t riding = 0;
    for (const auto& [name, whole] : tensors) {
      const auto need = needs.find(name);
      if (need == needs.end()) continue;
      std::optional<Array> part;
      if (shape_of(need->second) != whole->shape()) part = whole->slice(need->second);
      const std::string_view bytes = as_text(part ? part->bytes() : whole->bytes());
      rpc::Piece header = piece_header(need->first, whole->dtype(), whole->shape(), need->second);
      if (const size_t size = header.ByteSizeLong() + bytes.size(); riding + size <= kRidingBytes) {
        riding += size;
        rpc::SmallTensor& tensor = *own.add_tensors();
        *tensor.mutable_piece() = std::move(header);
        tensor.set_data(bytes.data(), bytes.size());
      } else {
        rpc::Command alone;
        *alone.mutable_tensor() = std::move(header);
        worker_group_.send(rank, alone, bytes);
      }
    }
    worker_group_.send(rank, own);
  }
}

void Coordinator::wait_for_all() {
  std::optional<std::pair<int, Envelope<rpc::Report>>> declined;
  for (int rank = 0; rank < worker_group_.ranks(); ++rank) {
    Envelope<rpc::Report> envelope = worker_group_.receive(rank);
    if (envelope.body.done().declined() && !declined) declined.emplace(rank, std::move(envelope));
  }
  --unanswered_;
  if (!declined) return;
  const auto& [rank, envelope] = *declined;
  if (envelope.body.done().bad_input()) throw ValueError(on_host_of(rank) + envelope.attachment);
  throw Error(fmt::format("{} failed: {}", worker_group_.name_of(rank), envelope.attachment));
}

}  // namespace shardwright::internal
