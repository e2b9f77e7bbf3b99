#include "launcher/rpc/network.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <array>
#include <memory>

#include "core/base/error.h"
#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

using Found = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

std::string text_of(const sockaddr* address) {
  const bool is_six = address->sa_family == AF_INET6;
  std::array<char, NI_MAXHOST> text = {};
  getnameinfo(address, is_six ? sizeof(sockaddr_in6) : sizeof(sockaddr_in), text.data(),
              text.size(), nullptr, 0, NI_NUMERICHOST);
  return is_six ? fmt::format("[{}]", text.data()) : text.data();
}

Found look_up(std::string name, const char* port) {
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
  const addrinfo hints = {.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), port, &hints, &found); error != 0)
    throw ValueError(fmt::format("cannot find the address \"{}\": {}", name, gai_strerror(error)));
  return {found, freeaddrinfo};
}

// Returns the name and the address of each network interface.
std::vector<std::pair<std::string, std::string>> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw_errno("cannot list this host's addresses");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET &&
        (each->ifa_flags & IFF_RUNNING) != 0) {
      found.emplace_back(each->ifa_name, text_of(each->ifa_addr));
    }
  }
  return found;
}

}  // namespace

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses;
  for (const auto& [name, address] : interfaces()) {
    if (!is_loopback(address)) addresses.push_back(address);
  }
  if (addresses.empty()) addresses.emplace_back(kLoopback);
  return addresses;
}

std::string resolve_address(const std::string& name) {
  for (const auto& [interface, address] : interfaces()) {
    if (interface == name) return address;
  }
  return text_of(look_up(name, nullptr)->ai_addr);
}

// Connecting a datagram socket chooses its route, and sends nothing.
std::string address_towards(const std::string& peer) {
  const Found found = look_up(without_port(peer), &peer[peer.rfind(':') + 1]);
  const FileHandle file(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage = {};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (connect(file.number(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(file.number(), own, &size) != 0) {
    throw_errno("there is no route to " + peer);
  }
  return text_of(own);
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("[::1]");
}

std::string without_port(const std::string& address) {
  return address.substr(0, address.rfind(':'));
}

}  // namespace shardwright::internal
