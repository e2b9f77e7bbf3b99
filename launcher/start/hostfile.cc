#include "launcher/start/hostfile.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/base/error.h"
#include "core/io/files.h"
#include "parallel/plan.h"

namespace shardwright::internal {
namespace {

constexpr size_t kMostBytes = 16 << 20;
constexpr size_t kLongestName = 255;

int read_slots(absl::string_view text) {
  int slots = 0;
  if (absl::SimpleAtoi(text, &slots) && slots >= 1 && slots <= kMaxDevices) return slots;
  throw ValueError(
      fmt::format("a host takes 1 to {} slots, not \"{:.40}\"", kMaxDevices, std::string(text)));
}

// The name goes to ssh, which must not take it for a flag, nor a shell for anything but a word.
bool is_host_name(const std::string& name) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_' || c == '@';
  };
  return !name.empty() && name.size() <= kLongestName && absl::ascii_isalnum(name[0]) &&
         std::ranges::all_of(name, is_plain);
}

Host read_line(absl::string_view line) {
  const std::vector<std::string> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t=,"), absl::SkipEmpty());
  const std::string first = words.empty() ? std::string(line) : words[0];
  const size_t colon = first.find(':');
  Host host{first.substr(0, colon)};
  if (!is_host_name(host.name) || first.rfind(':') != colon)
    throw ValueError(fmt::format("\"{:.60}\" is not a host's name or IPv4 address", first));
  if (colon != std::string::npos) host.slots = read_slots(first.substr(colon + 1));
  for (size_t i = 1; i < words.size(); i += 2) {
    const std::string key = absl::AsciiStrToLower(words[i]);
    const bool is_limit = key == "max_slots" || key == "max-slots";
    if ((key != "slots" && !is_limit) || i + 1 == words.size() || (!is_limit && host.slots > 0)) {
      throw ValueError(
          fmt::format("\"{:.60}\" is not understood. Write one host on a line, as in "
                      "\"{} slots=8\"",
                      words[i], host.name));
    }
    const int slots = read_slots(words[i + 1]);
    if (!is_limit) host.slots = slots;
  }
  return host;
}

}  // namespace

std::vector<Host> read_hostfile(const std::filesystem::path& path) {
  const MappedFile file(path);
  if (file.bytes().size() > kMostBytes)
    refuse_file(path, "is over 16 MiB, the most for a hostfile");
  if (file.bytes().find('\0') != std::string_view::npos)
    refuse_file(path, "is not UTF-8 text: it holds a zero byte, as UTF-16 does");
  const absl::string_view text =
      absl::StripPrefix({file.bytes().data(), file.bytes().size()}, "\xEF\xBB\xBF");
  std::vector<Host> hosts;
  std::map<std::string, size_t> places;
  int number = 0;
  int64_t total = 0;
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    try {
      const Host host = read_line(line);
      if ((total += std::max(host.slots, 1)) > kMaxDevices)
        throw ValueError(fmt::format("the hosts have more than {} slots in all", kMaxDevices));
      const auto [place, is_new] =
          places.try_emplace(absl::AsciiStrToLower(host.name), hosts.size());
      if (is_new) {
        hosts.push_back(host);
      } else {
        int& slots = hosts[place->second].slots;
        slots = std::max(slots, 1) + std::max(host.slots, 1);
      }
    } catch (const ValueError& error) {
      throw ValueError(fmt::format("{}:{}: {}", path.string(), number, error.what()));
    }
  }
  if (hosts.empty()) refuse_file(path, "names no host");
  return hosts;
}

int slots_of(const std::vector<Host>& hosts) {
  int slots = 0;
  for (const Host& host : hosts) slots += std::max(host.slots, 1);
  return slots;
}

std::vector<Host> place_ranks(const std::vector<Host>& hosts, int ranks) {
  auto open = static_cast<int>(std::ranges::count(hosts, 0, &Host::slots));
  int spare = std::max(ranks - (slots_of(hosts) - open), 0);
  if (spare > 0 && open == 0) {
    throw ValueError(fmt::format("the job has {} devices, but the hostfile has only {} slots",
                                 ranks, slots_of(hosts)));
  }
  std::vector<Host> used;
  for (Host host : hosts) {
    if (host.slots == 0) {
      host.slots = (spare + open - 1) / open;
      spare -= host.slots;
      --open;
    }
    host.slots = std::min(host.slots, ranks);
    ranks -= host.slots;
    if (host.slots > 0) used.push_back(host);
  }
  return used;
}

std::vector<Host> with_slots(std::vector<Host> hosts, int ranks) {
  std::map<std::string, int> shares;
  for (const Host& host : place_ranks(hosts, ranks)) shares[host.name] = host.slots;
  for (Host& host : hosts) {
    if (host.slots == 0) host.slots = std::max(shares[host.name], 1);
  }
  return hosts;
}

}  // namespace shardwright::internal
