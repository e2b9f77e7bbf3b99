#include "launcher/job/saver.h"

#include <fmt/format.h>

#include <algorithm>

#include "parallel/search/search.h"
#include "runtime/checkpoint/series.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Whether each rank's share of a checkpoint fits beside its arena, within the plan's limit.
bool has_room_for_copy(const Planned& planned) {
  const PlanData& plan = *planned.data;
  const int64_t limit = planned.search ? planned.search->limit : planned.options.memory;
  if (limit == 0 || plan.device != DeviceKind::kCpu) return true;
  for (int rank = 0; rank < plan.ranks(); rank += plan.stage_ranks) {
    int64_t total = 0;
    int64_t largest = 0;  // Replicas divide the work by whole tensors.
    for (const Port& port : plan.stages[rank / plan.stage_ranks].ports) {
      if (port.kind != PortKind::kParameter && port.kind != PortKind::kState) continue;
      const int64_t bytes = element_count(local_shape(port.layout, {})) * size_of(port.dtype);
      total += bytes * block_count(sharded_axes(port.layout));
      largest = std::max(largest, bytes);
    }
    if (plan.program_of(rank).arena_bytes + total / plan.stage_ranks + largest > limit)
      return false;
  }
  return true;
}

bool is_under_way(const std::future<SaveOutcome>& save, std::chrono::milliseconds patience) {
  return save.valid() && save.wait_for(patience) == std::future_status::timeout;
}

}  // namespace

void Saver::attach(WorkerGroup& worker_group, Coordinator& coordinator, const Planned& planned) {
  worker_group_ = &worker_group;
  coordinator_ = &coordinator;
  copies_ = has_room_for_copy(planned);
  saved_ = tried_ = changes_;
  tried_by_clock_ = false;
  tried_at_ = Clock::now();
}

void Saver::detach() {
  while (is_under_way(saving_, 50ms)) run_.abort_if_asked();
  if (saving_.valid()) collect();
  worker_group_ = nullptr;
  coordinator_ = nullptr;
  run_.requests().put_back();
}

void Saver::note_checkpoint(int64_t step) {
  last_saved_ = {step, checkpoint_folder(run_.settings().out, step)};
  run_.status().set_checkpoint(step);
  saved_ = tried_ = changes_;
}

bool Saver::is_scheduled(int64_t step) const {
  const int64_t every = run_.settings().save_every;
  return has_news() && every > 0 && step % every == 0;
}

bool Saver::is_due(int64_t step) const {
  if (!run_.has_folder()) return false;
  if (is_scheduled(step) || run_.requests().save_wanted()) return true;
  const Seconds interval(60 * run_.settings().save_minutes);
  // A timed save never waits for the last one, so that a slow disk does not hold up the steps.
  return changes_ != saved_ && interval > Seconds(0) && Clock::now() >= tried_at_ + interval &&
         !is_under_way(saving_, 0ms) && (has_news() || !saving_.valid());
}

void Saver::save_in_background(RunState state) {
  state.is_timed = !is_scheduled(state.step) && !run_.requests().save_wanted();
  finish();
  start(state, /*in_background=*/true, Succession::kNext);
  if (!copies_) finish();
}

SaveOutcome Saver::save(const RunState& state, Succession succession) {
  finish();
  start(state, /*in_background=*/false, succession);
  return finish();
}

SaveOutcome Saver::save_if_changed(const RunState& state, Succession succession) {
  finish();
  // A timed checkpoint is soon removed, so it does not serve as the one that a run ends with.
  return changes_ == saved_ && !tried_by_clock_ ? last_saved_ : save(state, succession);
}

void Saver::start(const RunState& state, bool in_background, Succession succession) {
  tried_ = changes_;
  tried_at_ = Clock::now();
  tried_by_clock_ = state.is_timed;
  owes_new_line_ = owes_new_line_ || succession == Succession::kNewLine;
  if (owes_new_line_) succession = Succession::kNewLine;
  const fs::path draft = draft_folder(run_.settings().out);
  const int64_t taken = run_.requests().take();
  const bool has_metrics = run_.folder().flush_metrics();
  coordinator_->start_save(draft, /*copy=*/in_background && copies_);
  saving_ = std::async(std::launch::async, [=, this] {
    SaveOutcome outcome = commit(draft, state, has_metrics, succession);
    if (!outcome.error.empty() && worker_group_->failure()) return outcome;
    if (!outcome.error.empty() && in_background)
      warn(fmt::format("step {} was not saved, and training goes on: {}", state.step,
                       outcome.error));
    run_.requests().answer(taken, outcome);
    return outcome;
  });
}

// A run that resumed from a checkpoint whose metrics were never written would have a gap in them.
SaveOutcome Saver::commit(const fs::path& draft, const RunState& state, bool has_metrics,
                          Succession succession) {
  const RunSettings& settings = run_.settings();
  try {
    coordinator_->finish_save();
    if (!has_metrics) throw Error("the metrics up to it cannot be written");
    run_.folder().sync_metrics();
    const fs::path folder = publish_checkpoint(settings.out, draft, worker_group_->ranks(), state,
                                               succession == Succession::kNewLine);
    run_.status().set_checkpoint(state.step);
    if (succession != Succession::kSuspect) prune_checkpoints(settings.out, settings.keep_last);
    return {state.step, folder};
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    return {.error = error.what()};
  }
}

SaveOutcome Saver::finish() {
  if (!saving_.valid()) return {};
  while (is_under_way(saving_, 50ms)) worker_group_->poll();
  SaveOutcome outcome = collect();
  if (!outcome.error.empty()) worker_group_->throw_if_failed();
  return outcome;
}

SaveOutcome Saver::collect() {
  SaveOutcome outcome = saving_.get();
  if (outcome.error.empty()) {
    last_saved_ = outcome;
    saved_ = tried_;
    owes_new_line_ = false;
  }
  return outcome;
}

}  // namespace shardwright::internal
