// Who may use a job's session, and when it ends.
#include "launcher/job/job.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/base/error.h"
#include "launcher/job/session.h"
#include "runtime/exec/plan_for_device.h"

namespace shardwright {

using internal::Clock;
using internal::Session;

struct Job::State {
  State(const Plan& plan, LaunchOptions options) {
    options.poll = [this, poll = std::move(options.poll)] {
      if (poll && !is_watcher) poll();
      if (closing && !std::exchange(knows_of_closing, true)) throw Error(kClosed);
    };
    session = std::make_unique<Session>(plan, options);
    note_progress();
    if (!options.run.out.empty())
      watcher =
          std::make_unique<std::jthread>([this](const std::stop_token& stop) { watch(stop); });
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    // In a forked child, the workers belong to the parent, and the threads that the destructors
    // would join do not exist.
    if (is_forked()) {
      static_cast<void>(session.release());
      static_cast<void>(watcher.release());
      return;
    }
    watcher.reset();
    const bool is_unwinding = std::uncaught_exceptions() > exceptions_at_launch;
    ask_to_close(is_unwinding ? Ending::kFailed : Ending::kDone,
                 is_unwinding ? "an exception ended the program's use of the job" : "");
    { const SessionLock last(*this); }
    if (!unsaved.empty()) internal::warn(unsaved);
  }

  bool is_forked() const { return getpid() != owner; }

  // Gives one call sole use of the session. On release it stops the workers if they are no longer
  // wanted.
  class SessionLock {
   public:
    explicit SessionLock(State& state) : state_(state), lock_(state.mutex) {
      state_.caller = std::this_thread::get_id();
    }
    SessionLock(const SessionLock&) = delete;
    SessionLock& operator=(const SessionLock&) = delete;
    ~SessionLock() {
      if (state_.session) state_.note_progress();
      if (state_.session && (state_.closing || state_.ended)) state_.end_session();
      state_.idle_since = Clock::now();
      state_.caller = std::thread::id();
    }

   private:
    State& state_;
    std::lock_guard<std::mutex> lock_;
  };

  template <typename Work>
  auto call(const Work& work) {
    if (is_forked())
      throw Error("a job can be used only by the process that launched it, and this is a fork");
    if (caller == std::this_thread::get_id())
      throw Error("this job is in the middle of another call, which must end first");
    const SessionLock held(*this);
    if (exit) throw *std::exchange(exit, std::nullopt);
    if (ended || closing) throw Error(ended.value_or(kClosed));
    try {
      if constexpr (std::is_void_v<decltype(work(*session))>) {
        work(*session);
        throw_if_interrupted();
      } else {
        auto result = work(*session);
        throw_if_interrupted();
        return result;
      }
    } catch (...) {
      ended = session->failure();
      throw_if_interrupted();
      throw;
    }
  }

  // What `poll` threw was held back until the call had finished, so that the run could be saved.
  void throw_if_interrupted() {
    if (!session->interruption()) return;
    ask_to_close(Ending::kInterrupted, "an interrupt");
    std::rethrow_exception(session->interruption());
  }

  // The first request to close decides how the job ends.
  void ask_to_close(Ending how, const std::string& why) {
    const std::lock_guard lock(facts);
    if (!closing) ending = {how, why};
    closing = true;
  }

  // The caller of the functions below must hold a SessionLock.

  void note_progress() {
    steps = session->steps_done();
    if (session->attempts() == std::exchange(attempts, session->attempts())) return;
    const std::lock_guard lock(facts);
    pids = session->worker_pids();
  }

  void end_session() {
    knows_of_closing = true;
    std::unique_lock lock(facts);
    const auto [how, why] = ended ? std::pair(Ending::kFailed, *ended) : ending;
    lock.unlock();
    try {
      session->end(how, why);
    } catch (const std::exception& error) {
      unsaved = error.what();
    }
    session.reset();
    if (!ended) ended = kClosed;
    gone = true;
  }

  // While the program is busy with something else, a run still saves by the clock and on request,
  // and stops on request. The program learns of that at its next call.
  void watch(const std::stop_token& stop) {
    constexpr std::chrono::milliseconds kTick(200);
    constexpr std::chrono::seconds kBusyElsewhere(2);
    is_watcher = true;
    std::mutex unused;
    std::condition_variable_any stopped;
    for (std::unique_lock lock(unused); !gone && !stop.stop_requested();) {
      stopped.wait_for(lock, stop, kTick, [] { return false; });
      if (caller != std::thread::id() || Clock::now() < idle_since.load() + kBusyElsewhere)
        continue;
      const SessionLock held(*this);
      if (!session || closing) continue;
      try {
        session->obey_requests();
      } catch (const Exit& request) {
        exit = request;
        ended = request.what();
      } catch (const std::exception&) {
        ended = session->failure();
      }
    }
  }

  static constexpr const char* kClosed = "the job has been closed";
  static inline thread_local bool is_watcher = false;

  const pid_t owner = getpid();
  const int exceptions_at_launch = std::uncaught_exceptions();
  std::atomic<int64_t> steps = 0;
  std::atomic<bool> closing = false;
  std::atomic<bool> gone = false;
  std::atomic<std::thread::id> caller;
  std::atomic<Clock::time_point> idle_since = Clock::now();

  std::mutex facts;  // Guards `pids` and `ending`, which any thread may use during another's call.
  std::vector<int64_t> pids;
  std::pair<Ending, std::string> ending;

  std::mutex mutex;
  std::unique_ptr<Session> session;
  int attempts = 0;
  bool knows_of_closing = false;
  std::optional<std::string> ended;  // Why the session has ended, once it has.
  std::optional<Exit> exit;          // For the next call to throw.
  std::string unsaved;               // Why its last steps were not saved, if they were not.
  std::unique_ptr<std::jthread> watcher;
};

Job::Job(std::unique_ptr<State> state) : state_(std::move(state)) {}
Job::Job(Job&&) noexcept = default;
Job& Job::operator=(Job&&) noexcept = default;
Job::~Job() = default;

Job::State& Job::state() const {
  if (!state_) throw ValueError("this Job has been moved from");
  return *state_;
}

StepResult Job::step(const Arrays& feeds, const StepOptions& options) {
  return state().call([&](Session& session) { return session.step(feeds, options); });
}

void Job::fit(const data::Dataset& dataset, int64_t steps,
              const std::function<void(const StepResult&)>& report,
              const std::function<void(const StepResult&)>& watch) {
  if (steps < 0) throw ValueError(fmt::format("fit needs at least 0 steps, not {}", steps));
  const auto data = state().call([&](Session& session) { return session.check_data(dataset); });
  // One step at a time lets `report` find the job just after the step that it is told of.
  for (int64_t done = 0, stride = report ? 1 : steps; done < steps; done += stride) {
    StepResult last;
    state().call([&](Session& session) {
      session.train(data, stride, [&](const StepResult& result) {
        if (watch) watch(result);
        last = result;
      });
    });
    if (report) report(last);
  }
}

std::vector<Array> Job::evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs) {
  return state().call([&](Session& session) { return session.evaluate(feeds, outputs); });
}

std::vector<Array> Job::predict(const Arrays& samples, const std::vector<Tensor>& outputs) {
  return state().call([&](Session& session) { return session.predict(samples, outputs); });
}

Arrays Job::gradients(const Arrays& feeds) {
  return state().call([&](Session& session) { return session.gradients(feeds); });
}

std::vector<Array> Job::outputs(const Arrays& feeds) {
  return state().call([&](Session& session) { return session.outputs(feeds); });
}

Arrays Job::parameters() {
  return state().call([](Session& session) { return session.parameters(); });
}

Array Job::parameter(const std::string& name) {
  return state().call([&](Session& session) { return session.parameter(name); });
}

std::string Job::provenance() {
  return state().call([](Session& session) { return session.provenance(); });
}

void Job::set_parameters(const Arrays& values) {
  state().call([&](Session& session) { session.set_parameters(values); });
}

void Job::save(const std::filesystem::path& folder) {
  state().call([&](Session& session) { session.save(folder); });
}

std::filesystem::path Job::checkpoint() {
  return state().call([](Session& session) { return session.checkpoint(); });
}

void Job::load(const std::filesystem::path& folder) {
  state().call([&](Session& session) { session.load(folder, /*with_state=*/true); });
}

void Job::load_parameters(const std::filesystem::path& folder) {
  state().call([&](Session& session) { session.load(folder, /*with_state=*/false); });
}

int64_t Job::steps_done() const { return state().steps; }

std::vector<int64_t> Job::worker_pids() const {
  const std::lock_guard lock(state().facts);
  return state().pids;
}

void Job::close(Ending ending, const std::string& why) {
  if (!state_ || state_->is_forked()) return;
  state_->ask_to_close(ending, why);
  // If `poll` has called this, the call that is under way will end the session when it returns.
  if (state_->caller == std::this_thread::get_id()) return;
  const State::SessionLock held(*state_);
  if (state_->session) state_->end_session();
  if (!state_->unsaved.empty()) throw Error(std::exchange(state_->unsaved, ""));
}

bool Job::closed() const { return !state_ || state_->gone; }

Job launch(const Plan& plan, const LaunchOptions& options) {
  return Job(std::make_unique<Job::State>(internal::plan_for_device(plan), options));
}

}  // namespace shardwright
