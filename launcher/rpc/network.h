// This host's addresses. Each is numeric, and an IPv6 one is in brackets.
#pragma once

#include <string>
#include <vector>

namespace shardwright::internal {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kEveryAddress = "0.0.0.0";

// The IPv4 addresses of the interfaces that are up. Loopback's only if there is no other.
std::vector<std::string> own_addresses();

// Returns the address of an interface, a host name or an address. Throws a ValueError if it has
// none.
std::string resolve_address(const std::string& name);

// Returns the address from which this host reaches "ADDRESS:PORT".
std::string address_towards(const std::string& peer);

bool is_loopback(const std::string& address);

// "10.0.0.5:80" gives "10.0.0.5".
std::string without_port(const std::string& address);

}  // namespace shardwright::internal
