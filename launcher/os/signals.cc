#include "launcher/os/signals.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

struct Delivery {
  int signal = 0;
  pid_t sender = 0;
};

// A handler can reach nothing but globals.
std::atomic<int> signal_socket = -1;
std::atomic<pid_t> watching_process = 0;

void forward_signal(int number, siginfo_t* info, void* /*context*/) {
  if (getpid() != watching_process) {
    std::signal(number, SIG_DFL);
    raise(number);
    return;
  }
  const int saved = errno;
  const Delivery delivery{number, info->si_pid};
  send(signal_socket, &delivery, sizeof(delivery), MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

}  // namespace

// Each process has one dispatcher. It is never destroyed, since its thread never ends.
class Dispatcher {
 public:
  static Dispatcher& get() {
    static std::mutex mutex;
    static Dispatcher* dispatcher = nullptr;
    const std::lock_guard lock(mutex);
    if (watching_process != getpid()) dispatcher = new Dispatcher;
    return *dispatcher;
  }

  void add(const SignalWatch& watch) {
    const std::lock_guard lock(mutex_);
    for (const int signal : watch.signals_) {
      Watched& watched = watched_[signal];
      if (watched.watches.empty()) sigaction(signal, nullptr, &watched.before);
      watched.watches.insert(&watch);
      struct sigaction action = {};
      action.sa_sigaction = forward_signal;
      action.sa_flags = SA_RESTART | SA_SIGINFO;
      if (signal != SIGHUP || watched.before.sa_handler != SIG_IGN)
        sigaction(signal, &action, nullptr);
    }
  }

  void remove(const SignalWatch& watch) {
    const std::lock_guard lock(mutex_);
    for (auto& [signal, watched] : watched_) {
      if (watched.watches.erase(&watch) > 0 && watched.watches.empty())
        sigaction(signal, &watched.before, nullptr);
    }
  }

 private:
  struct Watched {
    struct sigaction before = {};
    std::set<const SignalWatch*> watches;
  };

  Dispatcher() {
    signal_socket = sockets_[1].number();
    watching_process = getpid();
    std::thread([this] { serve(); }).detach();
  }

  void serve() {
    for (Delivery next; TEMP_FAILURE_RETRY(read(sockets_[0].number(), &next, sizeof(next))) > 0;) {
      const std::lock_guard lock(mutex_);
      for (const SignalWatch* watch : watched_[next.signal].watches)
        watch->handler_(next.signal, next.sender);
    }
  }

  std::array<FileHandle, 2> sockets_ = make_socket_pair();
  std::mutex mutex_;
  std::map<int, Watched> watched_;
};

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

SignalWatch::SignalWatch(std::vector<int> signals, Handler handler)
    : signals_(std::move(signals)), handler_(std::move(handler)) {
  Dispatcher::get().add(*this);
}

SignalWatch::~SignalWatch() { Dispatcher::get().remove(*this); }

}  // namespace shardwright::internal
