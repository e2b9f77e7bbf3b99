#include "launcher/command/stop_signals.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>

namespace shardwright::internal {
namespace {

using Clock = std::chrono::steady_clock;

// Leaves time to stop the workers within the ten seconds that `docker stop` and its kin allow.
constexpr std::chrono::seconds kTimeToSave(8);
// `timeout` and `make` pass on a signal that their child has also had, which is still one request.
constexpr std::chrono::milliseconds kEcho(500);

std::atomic<int> signal_socket = -1;  // A handler can reach nothing but a global.

void forward_signal(int signal) {
  const int saved = errno;
  send(signal_socket, &signal, sizeof(signal), MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

// A signal's number, or 0 once the socket is shut.
int next_signal(const FileHandle& socket) {
  int signal = 0;
  return TEMP_FAILURE_RETRY(read(socket.number(), &signal, sizeof(signal))) > 0 ? signal : 0;
}

bool readable_before(const FileHandle& socket, Clock::time_point deadline) {
  pollfd file = {socket.number(), POLLIN, 0};
  while (Clock::now() < deadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (poll(&file, 1, std::max(0, static_cast<int>(left.count()))) > 0) return true;
  }
  return false;
}

}  // namespace

StopSignals::StopSignals(std::function<void(const std::string&)> abort)
    : sockets_(make_socket_pair()), watcher_([this, abort = std::move(abort)] { watch(abort); }) {
  signal_socket = sockets_[1].number();
  struct sigaction action = {};
  sigaction(SIGHUP, nullptr, &action);
  const bool no_hangup = action.sa_handler == SIG_IGN;
  action = {};
  action.sa_handler = forward_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  if (!no_hangup) sigaction(SIGHUP, &action, nullptr);
}

StopSignals::~StopSignals() {
  signal_socket = -1;
  shutdown(sockets_[1].number(), SHUT_WR);
}

std::string StopSignals::received() const {
  return first_ == 0 ? "" : fmt::format("SIG{}", sigabbrev_np(first_));
}

void StopSignals::watch(const std::function<void(const std::string&)>& abort) {
  first_ = next_signal(sockets_[0]);
  if (first_ == 0) return;
  if (!training_) return abort(fmt::format("{} ended the job before its first step", received()));

  const Clock::time_point start = Clock::now();
  while (readable_before(sockets_[0], start + kTimeToSave)) {
    if (next_signal(sockets_[0]) == 0) return;
    if (Clock::now() > start + kEcho) {
      return abort("a second signal ended the job before it could save a checkpoint");
    }
  }
  abort(fmt::format("{} ended the job, which could not save a checkpoint within {} seconds",
                    received(), kTimeToSave.count()));
}

}  // namespace shardwright::internal
