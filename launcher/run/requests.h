// What the outside asks of a run, by a signal or a call: to save, or to save and stop.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "launcher/os/signals.h"
#include "launcher/rpc/client.h"

namespace shardwright::internal {

// Any thread may use it.
class Requests {
 public:
  // Each of these signals asks the run to stop.
  explicit Requests(std::vector<int> signals);

  // Signal handlers and RPCs call the next two functions.

  void stop(const std::string& by);
  // A request to stop is answered when the run has ended.
  SaveOutcome wait_for_save(bool stop, const std::function<bool()>& cancelled);

  // The run calls the functions from here on.

  // What has asked the run to stop, as in "SIGTERM", or empty if nothing has.
  std::string stopped_by() const;
  // Whether `shardwright stop` has asked, so that nothing should start the job again.
  bool is_stopped_for_good() const;
  // Why the run must end now, with no new checkpoint: it is not training yet, a signal has come
  // twice, or a rank is `silent` eight seconds after the request.
  std::optional<std::string> reason_to_abort(bool training,
                                             const std::function<bool()>& silent) const;

  bool save_wanted() const;
  // Call it when a save begins, which serves all who have asked so far. Returns the number to pass
  // to `answer`.
  int64_t take();
  void answer(int64_t taken, const SaveOutcome& outcome);
  // Call it if the save that had begun was lost with its workers, so that another is made.
  void put_back();
  // Answers everyone, now and later.
  void close(const SaveOutcome& outcome);

 private:
  void receive(int signal);

  mutable std::mutex mutex_;
  std::condition_variable answered_;
  std::string stopped_by_;
  Clock::time_point stopped_at_;
  std::map<int, Clock::time_point> first_seen_;  // When each signal first came.
  bool repeated_ = false;
  bool stopped_for_good_ = false;
  int64_t asked_ = 0;
  int64_t taken_ = 0;
  int64_t served_ = 0;
  SaveOutcome outcome_;
  bool closed_ = false;
  SignalWatch watch_;
};

}  // namespace shardwright::internal
