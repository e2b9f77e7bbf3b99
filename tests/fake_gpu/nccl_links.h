// How the stand-in for NCCL moves bytes between processes: over Unix sockets, one for each rank
// that may send to another. Nothing here blocks for more than a moment.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fake_gpu {

// What a rank tells the others as they connect.
struct Greeting {
  int rank = 0;
  int gpu = 0;  // The host's number for it.
  size_t host = 0;
  int colour = 0;  // Of a split.
  int key = 0;
};

// An open socket.
using Socket = std::shared_ptr<const int>;

struct Link {
  Greeting peer;
  Socket out;
  Socket in;
};

// Connects every rank with every other. All must give the same name, which no others use.
class Rendezvous {
 public:
  Rendezvous(std::string name, int size, const Greeting& own);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous();

  // A link for each rank, once all have come. This rank's own has no sockets.
  std::optional<std::vector<Link>> advance();

 private:
  std::string path_of(int rank) const;

  std::string name_;
  Greeting own_;
  Socket listener_;
  std::vector<Link> links_;
};

// Messages that progress together. A send is never buffered: it ends when its peer has received it.
class Transfers {
 public:
  enum class State : uint8_t { kUnderWay, kDone, kPeerLost };

  explicit Transfers(const std::vector<Link>& links);

  // Both ends must give the same `label`, which says what call the message is a part of.
  void send(int peer, const std::string& label, const std::byte* data, size_t bytes);
  void receive(int peer, const std::string& label, std::byte* data, size_t bytes);

  State advance();
  const Greeting& lost_peer() const { return lost_peer_; }

 private:
  using Label = std::array<char, 96>;

  // On the wire it is the label and the data, and then one byte the other way.
  struct Message {
    Label label{};
    std::byte* data = nullptr;
    size_t bytes = 0;
    Label on_wire{};
    size_t moved = 0;
  };

  // The messages over one socket, in order.
  struct Lane {
    int socket = -1;
    bool sends = false;
    Greeting peer;
    std::deque<Message> messages;
  };

  static void add(Lane& lane, const std::string& label, std::byte* data, size_t bytes);
  // Moves what it can. Returns the poll event that it waits for, 0 if it is done, or POLLHUP.
  static short move(Lane& lane);

  std::vector<Lane> lanes_;  // To each rank, and then from it.
  Greeting lost_peer_;
};

}  // namespace fake_gpu
