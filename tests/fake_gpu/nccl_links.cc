#include "tests/fake_gpu/nccl_links.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu {
namespace {

constexpr int kPollMilliseconds = 5;

Socket own_socket(int descriptor) {
  if (descriptor < 0) undefined_behaviour(fmt::format("NCCL's socket: {}", std::strerror(errno)));
  return {new int(descriptor), [](const int* owned) {
            close(*owned);
            delete owned;
          }};
}

Socket make_socket(int flags) {
  return own_socket(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
}

// `call` is bind or connect.
bool at_path(decltype(&connect) call, const Socket& socket, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return call(*socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

}  // namespace

Rendezvous::Rendezvous(std::string name, int size, const Greeting& own)
    : name_(std::move(name)), own_(own), listener_(make_socket(SOCK_NONBLOCK)), links_(size) {
  links_[own.rank].peer = own;
  if (!at_path(bind, listener_, path_of(own.rank)) || listen(*listener_, size) != 0)
    undefined_behaviour(fmt::format("NCCL's rank {} cannot join: {}", own.rank, strerror(errno)));
}

Rendezvous::~Rendezvous() { unlink(path_of(own_.rank).c_str()); }

// In the file system, so that it reaches across network namespaces.
std::string Rendezvous::path_of(int rank) const {
  return fmt::format("/tmp/fake-nccl-{}-{}", name_, rank);
}

std::optional<std::vector<Link>> Rendezvous::advance() {
  for (int came = 0; (came = accept4(*listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    const Socket in = own_socket(came);
    Greeting peer;
    if (recv(*in, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer)) continue;
    if (peer.rank >= std::ssize(links_))
      undefined_behaviour("NCCL's ranks disagree on their count");
    links_[peer.rank].peer = peer;
    links_[peer.rank].in = in;
  }
  bool complete = true;
  for (int rank = 0; rank < std::ssize(links_); ++rank) {
    if (rank == own_.rank) continue;
    Link& link = links_[rank];
    if (!link.out) {
      const Socket out = make_socket(0);
      if (at_path(connect, out, path_of(rank)) &&
          ::send(*out, &own_, sizeof(own_), MSG_NOSIGNAL) > 0)
        link.out = out;
    }
    complete = complete && link.in && link.out;
  }
  return complete ? std::optional(links_) : std::nullopt;
}

Transfers::Transfers(const std::vector<Link>& links) {
  for (const Link& link : links) {
    lanes_.push_back({link.out ? *link.out : -1, true, link.peer});
    lanes_.push_back({link.in ? *link.in : -1, false, link.peer});
  }
}

void Transfers::add(Lane& lane, const std::string& label, std::byte* data, size_t bytes) {
  Message& message = lane.messages.emplace_back(Message{.data = data, .bytes = bytes});
  label.copy(message.label.data(), message.label.size() - 1);
  message.on_wire = message.label;
}

void Transfers::send(int peer, const std::string& label, const std::byte* data, size_t bytes) {
  add(lanes_[2 * peer], label, const_cast<std::byte*>(data), bytes);
}

void Transfers::receive(int peer, const std::string& label, std::byte* data, size_t bytes) {
  add(lanes_[2 * peer + 1], label, data, bytes);
}

short Transfers::move(Lane& lane) {
  while (!lane.messages.empty()) {
    Message& message = lane.messages.front();
    const size_t data_end = sizeof(Label) + message.bytes;
    std::byte receipt{};
    const std::span<std::byte> next =
        message.moved < sizeof(Label)
            ? std::as_writable_bytes(std::span(message.on_wire)).subspan(message.moved)
        : message.moved < data_end
            ? std::span(message.data, message.bytes).subspan(message.moved - sizeof(Label))
            : std::span(&receipt, 1);
    const bool writes = lane.sends == (message.moved < data_end);
    const ssize_t moved =
        writes ? ::send(lane.socket, next.data(), next.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
               : recv(lane.socket, next.data(), next.size(), MSG_DONTWAIT);
    if (moved < 0 && errno == EAGAIN) return writes ? POLLOUT : POLLIN;
    if (moved <= 0) return POLLHUP;
    message.moved += moved;
    if (message.moved == sizeof(Label) && message.on_wire != message.label) {
      undefined_behaviour(fmt::format("NCCL's ranks disagree: this one has {}, and rank {} has {}",
                                      message.label.data(), lane.peer.rank,
                                      message.on_wire.data()));
    }
    if (message.moved > data_end) lane.messages.pop_front();
  }
  return 0;
}

Transfers::State Transfers::advance() {
  std::vector<pollfd> waiting;
  State state = State::kDone;
  for (Lane& lane : lanes_) {
    const short event = move(lane);
    if (event == POLLHUP) {
      state = State::kPeerLost;
      lost_peer_ = lane.peer;
    } else if (event != 0) {
      waiting.push_back({lane.socket, event});
      if (state == State::kDone) state = State::kUnderWay;
    }
  }
  if (state != State::kDone) poll(waiting.data(), waiting.size(), kPollMilliseconds);
  return state;
}

}  // namespace fake_gpu
