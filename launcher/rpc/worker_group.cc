#include "launcher/rpc/worker_group.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "launcher/rpc/wire.h"

namespace shardwright::internal {
namespace {

using Lock = std::unique_lock<std::mutex>;

constexpr std::chrono::milliseconds kTick(50);
// A larger attachment may not fit the stream's buffers, and then waits for the worker to read.
constexpr size_t kBufferedBytes = size_t{256} << 10;

// One failure sets off others, and they are not seen in order. So the cause that comes last in this
// list is the one that is reported.
enum class Cause : uint8_t { kStall, kProcess, kOwnAccount, kSilence, kDeath, kForGood };

struct Suspicion {
  Cause cause = Cause::kStall;
  std::string text;
  std::vector<int> culprits;
};

// A rank's save or load.
struct DiskWork {
  int64_t progress = -1;
  Seconds moved_at = {};
};

struct WorkerLink {
  std::array<DiskWork, 2> disk_work;  // A load, and a save, which may be in the background.
  std::optional<WorkerView> view;
  Seconds heard_at = {};
  std::deque<Envelope<rpc::Report>> reports;
  std::deque<std::string> saves;
  std::function<void()> disconnect;
  std::mutex writing;  // Keeps the stream alive during a write.
  std::function<void(const rpc::Command&, std::string_view)> write;
};

// A heartbeat that was made before an answer may be sent after it.
void update_timing(RankTiming& known, const rpc::Report::Timing& timing) {
  if (timing.steps() <= known.steps) return;
  known = {timing.steps(), load_stats(timing.last()), timing.busy_ms(),
           timing.last().peak_resident_bytes()};
}

}  // namespace

struct WorkerGroup::State {
  explicit State(WorkerGroupOptions given) : options(std::move(given)), links(options.ranks) {
    watchdog = std::jthread([this] { watch(); });
  }

  void watch() {
    Lock lock(mutex);
    for (auto last = Clock::now(); !failure && !dismissed;) {
      ended.wait_for(lock, kTick);
      // A coordinator that was itself stopped has heard nothing, through no fault of the workers.
      clock += std::min<Seconds>(Clock::now() - last, 4 * kTick);
      last = Clock::now();
      if (dismissed) break;
      if (!suspicion) look_for_hang();
      // Waiting for two intervals brings a heartbeat from each survivor, which shows where it is
      // stuck.
      if (suspicion && clock > suspected_at + 2 * heartbeat_interval(options.ranks)) pronounce();
    }
  }

  void poll_if_due() {
    if (Clock::now() < next_poll) return;
    try {
      if (options.poll) options.poll();
    } catch (...) {
      const Lock lock(mutex);
      end("the job was interrupted, and its workers have stopped");
      throw;
    }
    next_poll = Clock::now() + kTick;
  }

  // Returns with `mutex` held, once `ready` holds. Throws if the attempt has failed.
  template <typename Ready>
  Lock wait(const Ready& ready, const std::function<void()>& meanwhile = {}) {
    while (true) {
      poll_if_due();
      if (meanwhile) meanwhile();
      Lock lock(mutex);
      if (!changed.wait_until(lock, next_poll, [&] { return failure || ready(); })) continue;
      throw_if_failed();
      return lock;
    }
  }

  // The caller of the functions below must hold `mutex`.

  std::vector<WorkerView> views() const {
    std::vector<WorkerView> all;
    for (const WorkerLink& link : links) {
      if (link.view) all.emplace_back(*link.view).silence = clock - link.heard_at;
    }
    return all;
  }

  Seconds hang_timeout() const {
    return std::max(options.hang_timeout, 4 * heartbeat_interval(options.ranks));
  }

  // A disk is judged only when a heartbeat arrives, so that a frozen rank is not taken for a dead
  // disk.
  void watch_disk(WorkerLink& link, const rpc::Report::Heartbeat& beat) {
    for (const rpc::Report::DiskWork& work : beat.disk_work()) {
      DiskWork& known = link.disk_work[work.saving() ? 1 : 0];
      if (work.progress() != known.progress) known = {work.progress(), clock};
      if (clock <= known.moved_at + hang_timeout()) continue;
      const WorkerInfo& worker = link.view->info;
      suspect({Cause::kOwnAccount,
               describe_dead_disk(worker, work.saving(), work.path(), hang_timeout()),
               {worker.rank}});
    }
  }

  void look_for_hang() {
    const Seconds timeout = hang_timeout();
    Seconds longest_silence(0);
    bool busy = false;
    bool waiting = false;
    for (const WorkerLink& link : links) {
      if (!link.view) continue;
      longest_silence = std::max(longest_silence, clock - link.heard_at);
      busy = busy || is_patient_work(link.view->activity.kind);
      waiting = waiting || link.view->activity.kind != ActivityKind::kIdle;
    }
    if (busy || !waiting || joined < options.ranks) moved_at = clock;

    if (longest_silence > timeout) {
      std::vector<WorkerInfo> silent;
      std::vector<int> ranks;
      for (const WorkerView& view : views()) {
        if (view.silence < timeout * 0.6) continue;
        silent.push_back(view.info);
        ranks.push_back(view.info.rank);
      }
      suspect({Cause::kSilence, describe_silence(silent, timeout), ranks});
    } else if (clock > moved_at + timeout && longest_silence < timeout / 2) {
      suspect({Cause::kStall, describe_stall(views(), timeout)});
    } else if (joined < options.ranks && clock > options.start_timeout) {
      suspect({Cause::kProcess, fmt::format("the workers did not start within {:g} seconds",
                                            options.start_timeout.count())});
    }
  }

  void suspect(Suspicion next) {
    if (dismissed || (suspicion && suspicion->cause >= next.cause)) return;
    if (!suspicion) suspected_at = clock;
    suspicion = std::move(next);
  }

  // A death is blamed only once all ranks have joined. Before that, the first worker seen to die
  // may be the victim of one that never connected.
  void blame_first_death() {
    if (first_death && joined == options.ranks &&
        !(suspicion && suspicion->cause >= Cause::kSilence))
      suspect({Cause::kDeath, describe_death(*first_death), {first_death->rank}});
  }

  void pronounce() {
    std::string text = suspicion->text;
    std::vector<WorkerView> others = views();
    std::erase_if(others, [&](const WorkerView& view) {
      return std::ranges::binary_search(suspicion->culprits, view.info.rank);
    });
    std::vector<int> missing;
    for (int rank = 0; rank < options.ranks; ++rank) {
      if (!links[rank].view) missing.push_back(rank);
    }
    if (!missing.empty()) {
      text += fmt::format("\nNot heard from: {}.", describe_ranks(missing));
    } else if (!others.empty()) {
      text += (suspicion->culprits.empty() ? "\nThe ranks were:" : "\nThe others were:") +
              whereabouts(others);
    }
    end(text, /*is_fault=*/suspicion->cause != Cause::kForGood);
  }

  void end(const std::string& why, bool is_fault = false) {
    if (failure) return;
    failure = why;
    failure_is_fault = is_fault;
    for (const WorkerLink& link : links) {
      if (link.disconnect) link.disconnect();
    }
    for (auto* waiters : {&changed, &saved, &ended}) waiters->notify_all();
  }

  void throw_if_failed() const {
    if (failure && failure_is_fault) throw Fault(*failure);
    if (failure) throw Error(*failure);
  }

  const WorkerGroupOptions options;
  Clock::time_point next_poll;  // Only the driving thread uses it.

  mutable std::mutex mutex;
  std::condition_variable changed;
  std::condition_variable saved;
  std::condition_variable ended;
  std::vector<WorkerLink> links;
  int joined = 0;
  int awaited = 0;  // The rank whose report the driving thread last asked for.
  bool dismissed = false;
  Seconds clock = {};  // For how long the watchdog has been awake.
  Seconds moved_at = {};
  Seconds suspected_at = {};
  std::optional<WorkerInfo> first_death;
  std::optional<Suspicion> suspicion;
  std::optional<std::string> failure;
  bool failure_is_fault = false;

  std::jthread watchdog;
};

WorkerGroup::WorkerGroup(WorkerGroupOptions options)
    : state_(std::make_unique<State>(std::move(options))) {}
WorkerGroup::~WorkerGroup() { fail("the job has ended"); }

const WorkerGroupOptions& WorkerGroup::options() const { return state_->options; }

std::vector<WorkerInfo> WorkerGroup::wait_for_workers() {
  const Lock lock = state_->wait([&] { return state_->joined == ranks(); });
  std::vector<WorkerInfo> workers;
  for (const WorkerLink& link : state_->links) workers.push_back(link.view->info);
  return workers;
}

void WorkerGroup::send(int rank, const rpc::Command& command, std::string_view attachment) {
  WorkerLink& link = state_->links[rank];
  const auto write = [&] {
    const Lock lock(link.writing);
    // If the stream has ended, the next `receive` reports it.
    if (link.write) link.write(command, attachment);
  };
  if (!options().poll || attachment.size() <= kBufferedBytes) return write();
  // A poll that throws disconnects the stream, which ends the write.
  std::future<void> writing = std::async(std::launch::async, write);
  while (writing.wait_until(state_->next_poll) == std::future_status::timeout) poll();
  writing.get();
}

Envelope<rpc::Report> WorkerGroup::receive(int rank, const std::function<void()>& meanwhile) {
  auto& reports = state_->links[rank].reports;
  const auto has_come = [&] {
    state_->awaited = rank;
    return !reports.empty();
  };
  const Lock lock = state_->wait(has_come, meanwhile);
  Envelope<rpc::Report> envelope = std::move(reports.front());
  reports.pop_front();
  return envelope;
}

void WorkerGroup::poll() { state_->poll_if_due(); }

bool WorkerGroup::dismiss() {
  {
    const Lock lock(state_->mutex);
    state_->dismissed = true;
    if (state_->suspicion || state_->joined < ranks()) state_->end("the job has ended");
    if (state_->failure) return false;
  }
  rpc::Command command;
  command.mutable_exit();
  for (int rank = 0; rank < ranks(); ++rank) send(rank, command);
  return true;
}

std::string WorkerGroup::receive_saved(int rank) {
  auto& saves = state_->links[rank].saves;
  Lock lock(state_->mutex);
  state_->saved.wait(lock, [&] { return state_->failure || !saves.empty(); });
  // A rank's save counts once it is on the disk, even if the rank has failed since.
  if (saves.empty()) state_->throw_if_failed();
  std::string why_not = std::move(saves.front());
  saves.pop_front();
  return why_not;
}

std::vector<WorkerView> WorkerGroup::views() const {
  const Lock lock(state_->mutex);
  return state_->views();
}

std::string WorkerGroup::name_of(int rank) const {
  const Lock lock(state_->mutex);
  return describe(state_->links[rank].view.value().info);
}

std::optional<std::string> WorkerGroup::failure() const {
  const Lock lock(state_->mutex);
  return state_->failure;
}

void WorkerGroup::throw_if_failed() const {
  const Lock lock(state_->mutex);
  state_->throw_if_failed();
}

void WorkerGroup::fail(const std::string& why) {
  const Lock lock(state_->mutex);
  state_->end(why);
}

void WorkerGroup::lose_process(const std::string& what) {
  const Lock lock(state_->mutex);
  state_->suspect({Cause::kProcess, what});
}

void WorkerGroup::lose_for_good(const std::string& what) {
  const Lock lock(state_->mutex);
  state_->suspect({Cause::kForGood, what});
}

bool WorkerGroup::join(const WorkerInfo& worker, const std::string& its_version,
                       ServerStream<rpc::Command> stream) {
  const Lock lock(state_->mutex);
  if (worker.rank < 0 || worker.rank >= ranks() || state_->links[worker.rank].view) return false;
  if (its_version != version()) state_->end(describe_other_version(describe(worker), its_version));
  if (state_->failure) return false;
  WorkerLink& link = state_->links[worker.rank];
  link.view = {worker};
  link.heard_at = state_->clock;
  link.disconnect = std::move(stream.disconnect);
  link.write = std::move(stream.write);
  ++state_->joined;
  state_->blame_first_death();
  if (state_->joined == ranks()) state_->changed.notify_all();
  return true;
}

void WorkerGroup::hear(int rank) {
  const Lock lock(state_->mutex);
  state_->links[rank].heard_at = state_->clock;
}

void WorkerGroup::deliver(int rank, Envelope<rpc::Report> envelope) {
  const Lock lock(state_->mutex);
  WorkerLink& link = state_->links[rank];
  WorkerView& view = *link.view;
  if (envelope.body.has_heartbeat()) {
    const rpc::Report::Heartbeat& beat = envelope.body.heartbeat();
    if (beat.activity().progress() != view.activity.progress) state_->moved_at = state_->clock;
    view.activity = load_activity(beat.activity());
    view.writing_checkpoint = beat.activity().writing_checkpoint();
    view.resident_bytes = beat.memory().resident_bytes();
    update_timing(view.timing, beat.timing());
    state_->watch_disk(link, beat);
  } else if (envelope.body.has_failure()) {
    state_->suspect({Cause::kOwnAccount,
                     fmt::format("{} failed: {}", describe(view.info), envelope.attachment),
                     {rank}});
  } else if (envelope.body.has_saved()) {
    link.saves.push_back(std::move(envelope.attachment));
    state_->saved.notify_all();
  } else {
    update_timing(view.timing, envelope.body.done().timing());
    link.reports.push_back(std::move(envelope));
    if (rank == state_->awaited) state_->changed.notify_all();
  }
}

void WorkerGroup::leave(int rank) {
  WorkerLink& link = state_->links[rank];
  {
    const Lock lock(state_->mutex);
    link.disconnect = nullptr;
    if (!state_->first_death && !state_->dismissed && !state_->failure) {
      state_->first_death = link.view->info;
      state_->blame_first_death();
    }
  }
  const Lock lock(link.writing);
  link.write = nullptr;
}

std::string describe_other_version(const std::string& who, const std::string& its_version) {
  return fmt::format("{} runs Shardwright {}, but its coordinator runs {}. They must be the same.",
                     who, its_version, version());
}

}  // namespace shardwright::internal
