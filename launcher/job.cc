// Who may use a job's session, and when it ends.
#include "launcher/job.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "core/error.h"
#include "launcher/job/session.h"
#include "runtime/plan_for_device.h"

namespace shardwright {

using internal::Session;

struct Job::State {
  State(const Plan& plan, LaunchOptions options) {
    options.poll = [this, poll = std::move(options.poll)] {
      if (poll) poll();
      if (closing) throw Error(kClosed);
    };
    session = std::make_unique<Session>(plan, options);
    for (const internal::WorkerView& worker : session->workers()) pids.push_back(worker.info.pid);
    steps = session->steps_done();
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    // The workers are the parent's, and the threads that the session would wait for are not here.
    if (is_forked()) static_cast<void>(session.release());
  }

  bool is_forked() const { return getpid() != owner; }

  // One call's use of the session. It stops the workers afterwards if they are no longer wanted.
  class Turn {
   public:
    explicit Turn(State& state) : state_(state), lock_(state.mutex) {
      state_.caller = std::this_thread::get_id();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      if (state_.session) {
        state_.steps = state_.session->steps_done();
        if (state_.closing) state_.ended = kClosed;
      }
      if (state_.ended) state_.session.reset();
      state_.gone = !state_.session;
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
    const Turn turn(*this);
    if (ended || closing) throw Error(ended.value_or(kClosed));
    try {
      return work(*session);
    } catch (...) {
      ended = session->failure();
      throw;
    }
  }

  static constexpr const char* kClosed = "the job has been closed";

  const pid_t owner = getpid();
  std::vector<int64_t> pids;
  std::atomic<int64_t> steps = 0;
  std::atomic<bool> closing = false;
  std::atomic<bool> gone = false;
  std::atomic<std::thread::id> caller;

  std::mutex mutex;
  std::unique_ptr<Session> session;
  std::optional<std::string> ended;  // Why the session has.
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

// No step is queued ahead, so that `report` finds the job just after the step that it is told of.
void Job::fit(const data::Dataset& dataset, int64_t steps,
              const std::function<void(const StepResult&)>& report) {
  if (steps < 0) throw ValueError(fmt::format("fit needs at least 0 steps, not {}", steps));
  const auto source = state().call([&](Session& session) { return session.check_data(dataset); });
  for (int64_t i = 0; i < steps; ++i) {
    const StepResult result = state().call([&](Session& session) { return session.step(source); });
    if (report) report(result);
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
std::vector<int64_t> Job::worker_pids() const { return state().pids; }

void Job::close() {
  if (!state_ || state_->is_forked()) return;
  state_->closing = true;
  // From inside `poll`, the call that is under way ends the session.
  if (state_->caller == std::this_thread::get_id()) return;
  const State::Turn turn(*state_);
}

bool Job::closed() const { return !state_ || state_->gone; }

Job launch(const Plan& plan, const LaunchOptions& options) {
  return Job(std::make_unique<Job::State>(internal::plan_for_device(plan), options));
}

}  // namespace shardwright
