// Signals, as calls on an ordinary thread.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

namespace shardwright::internal {

// "SIGTERM"
std::string signal_name(int signal);

// Several may watch one signal, and its earlier action comes back when the last goes. A SIGHUP that
// is ignored, as under nohup, stays so. A child that is forked meanwhile dies of them as usual.
class SignalWatch {
 public:
  using Handler = std::function<void(int signal, pid_t sender)>;

  SignalWatch(std::vector<int> signals, Handler handler);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  // Waits for its handler, if that is running.
  ~SignalWatch();

 private:
  friend class Dispatcher;

  std::vector<int> signals_;
  Handler handler_;
};

}  // namespace shardwright::internal
