#include "launcher/coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "launcher/wire.h"
#include "parallel/plan_proto.h"

namespace shardwright::internal {

void require_finite(const StepReport& report) {
  if (std::isfinite(report.loss) && std::isfinite(report.grad_norm)) return;
  throw Error(fmt::format("the {} is not finite at step {} (loss {:.6g}, gradient norm {:.6g})",
                          std::isfinite(report.loss) ? "gradient norm" : "loss", report.step,
                          report.loss, report.grad_norm));
}

Coordinator::Coordinator(Hub& hub, std::shared_ptr<const PlanData> plan, int threads_per_worker)
    : hub_(hub), plan_(std::move(plan)) {
  rpc::Command command;
  command.mutable_load();
  broadcast(command, serialize_plan(*plan_));
  command.mutable_start()->set_nccl_id(hub_.receive(0).body.done().nccl_id());
  for (int rank = 1; rank < hub_.ranks(); ++rank) hub_.receive(rank);

  command.mutable_start()->set_threads(threads_per_worker);
  broadcast(command);
  wait_for_all();
}

void Coordinator::use_data(const DataOptions& data) {
  rpc::Command command;
  rpc::Command::UseData& use = *command.mutable_use_data();
  for (const std::string& path : data.paths) use.add_paths(std::filesystem::absolute(path));
  use.set_vocab(data.vocab);
  use.set_seq(data.seq);
  use.set_batch(data.batch);
  use.set_seed(data.seed);
  broadcast(command);
  wait_for_all();
}

void Coordinator::write_parameter(const std::string& name, const Array& value) {
  send_tensor(PortKind::kParameter, name, value);
  rpc::Command command;
  command.mutable_write();
  broadcast(command);
  wait_for_all();
}

void Coordinator::start_step(int64_t step, const Arrays& feeds, bool update) {
  for (const auto& [name, value] : feeds) send_tensor(PortKind::kFeed, name, value);
  rpc::Command command;
  command.mutable_step()->set_step(step);
  command.mutable_step()->set_update(update);
  broadcast(command);
  steps_.push_back(step);
}

StepReport Coordinator::finish_step() {
  StepReport report{.step = steps_.front()};
  steps_.pop_front();
  for (int rank = 0; rank < hub_.ranks(); ++rank) {
    const Letter<rpc::Report> letter = hub_.receive(rank);
    const rpc::Report::Done& done = letter.body.done();
    for (const auto& [name, value] : done.scalars()) {
      if (name == kLossOutput) report.loss = value;
      if (name == kGradNormOutput) report.grad_norm = value;
      if (name == kLearningRateOutput) report.lr = value;
    }
    report.ranks.push_back({.stats = {.compute_ms = done.compute_ms(),
                                      .comm_wait_ms = done.comm_wait_ms(),
                                      .data_wait_ms = done.data_wait_ms(),
                                      .matrix_flops = done.matrix_flops(),
                                      .bytes_sent = done.bytes_sent()},
                            .peak_resident_bytes = done.peak_resident_bytes()});
  }
  return report;
}

Arrays Coordinator::read(PortKind kind) {
  using Read = rpc::Command::Read;
  rpc::Command command;
  command.mutable_read()->set_ports(kind == PortKind::kParameter  ? Read::PARAMETERS
                                    : kind == PortKind::kGradient ? Read::GRADIENTS
                                                                  : Read::OUTPUTS);
  broadcast(command);
  Arrays arrays;
  for (int rank = 0; rank < hub_.ranks(); ++rank) {
    for (auto letter = hub_.receive(rank); letter.body.has_piece(); letter = hub_.receive(rank)) {
      std::vector<Piece> pieces;
      pieces.push_back(make_piece(letter.body.piece(), letter.attachment));
      assemble(pieces, arrays);
    }
  }
  return arrays;
}

void Coordinator::save(const std::filesystem::path& folder) {
  rpc::Command command;
  command.mutable_save()->set_folder(std::filesystem::absolute(folder));
  broadcast(command);
  wait_for_all();
}

void Coordinator::broadcast(const rpc::Command& command, std::string_view attachment) {
  for (int rank = 0; rank < hub_.ranks(); ++rank) hub_.send(rank, command, attachment);
}

void Coordinator::wait_for_all() {
  for (int rank = 0; rank < hub_.ranks(); ++rank) hub_.receive(rank);
}

void Coordinator::send_tensor(PortKind kind, const std::string& name, const Array& value) {
  rpc::Command command;
  *command.mutable_tensor() =
      piece_header(name, value.dtype(), value.shape(), whole_box(value.shape()));
  const auto matches = [&](const Port& port) { return port.kind == kind && port.name == name; };
  for (int rank = 0; rank < hub_.ranks(); ++rank) {
    const std::vector<Port>& ports = plan_->stage_of(rank).ports;
    if (std::any_of(ports.begin(), ports.end(), matches)) {
      hub_.send(rank, command, as_text(value.bytes()));
    }
  }
}

}  // namespace shardwright::internal
