#include "launcher/cli/findings.h"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/rpc/diagnosis.h"
#include "launcher/worker/checkup.h"

namespace shardwright::internal {
namespace {

std::string show_rate(double rate) {
  return rate > 0 ? fmt::format("{:.3g} GB/s", rate / 1e9) : "-";
}

// For each fact, the value that most hosts report. The first host breaks a tie.
std::map<std::string, std::string> usual_facts(const std::vector<HostFindings>& hosts) {
  std::map<std::string, std::map<std::string, int>> counts;
  for (const HostFindings& host : hosts) {
    for (const auto& [name, value] : host.facts) ++counts[name][value];
  }
  std::map<std::string, std::string> usual;
  for (const HostFindings& host : hosts) {
    for (const auto& [name, value] : host.facts) {
      std::string& best = usual.try_emplace(name, value).first->second;
      if (counts[name][value] > counts[name][best]) best = value;
    }
  }
  return usual;
}

void find_slow_hosts(std::vector<HostFindings>& hosts, double HostFindings::*rate,
                     const char* where) {
  std::vector<double> rates;
  for (const HostFindings& host : hosts) {
    if (host.*rate > 0) rates.push_back(host.*rate);
  }
  if (rates.empty()) return;
  std::ranges::sort(rates);
  const double usual = rates[rates.size() / 2];
  for (HostFindings& host : hosts) {
    if (host.*rate == 0 || host.*rate >= usual / 2) continue;
    host.problems.push_back(fmt::format("is slow {}: {}, where most hosts have {}", where,
                                        show_rate(host.*rate), show_rate(usual)));
  }
}

Json rate_as_json(double rate) { return rate > 0 ? Json(rate) : Json(); }

}  // namespace

bool Findings::is_sound() const {
  return failure.empty() &&
         std::ranges::all_of(hosts, [](const HostFindings& host) { return host.problems.empty(); });
}

void find_odd_hosts(std::vector<HostFindings>& hosts) {
  const std::map<std::string, std::string> usual = usual_facts(hosts);
  for (HostFindings& host : hosts) {
    for (const auto& [name, value] : host.facts) {
      if (value.starts_with(kUnusable)) {
        host.problems.push_back(
            fmt::format("has no usable {}: {}", name, value.substr(kUnusable.size())));
      } else if (value != usual.at(name) && !usual.at(name).starts_with(kUnusable)) {
        host.problems.push_back(
            fmt::format("differs in {}: {}, where others have {}", name, value, usual.at(name)));
      }
    }
  }
  find_slow_hosts(hosts, &HostFindings::within, "among its own workers");
  find_slow_hosts(hosts, &HostFindings::with_others, "with other hosts");
}

Json as_json(const Findings& findings) {
  Json hosts = Json::array();
  for (const HostFindings& host : findings.hosts) {
    hosts.push_back({{"host", host.name},
                     {"ranks", host.ranks},
                     {"facts", host.facts},
                     {"within_bytes_per_s", rate_as_json(host.within)},
                     {"with_others_bytes_per_s", rate_as_json(host.with_others)},
                     {"problems", host.problems}});
  }
  return {{"ok", findings.is_sound()},
          {"error", findings.failure.empty() ? Json() : Json(findings.failure)},
          {"all_reduce_bytes_per_s", rate_as_json(findings.all_reduce)},
          {"hosts", hosts}};
}

std::string as_text(const Findings& findings) {
  std::string text;
  for (const auto& [name, value] : usual_facts(findings.hosts))
    text += fmt::format("{:<18} {}\n", name, printable(value));
  constexpr std::string_view kRow = "{:<24} {:<16} {:>12} {:>12}\n";
  text += "\n" + fmt::format(kRow, "host", "workers", "within", "with others");
  std::string problems;
  for (const HostFindings& host : findings.hosts) {
    text += fmt::format(kRow, printable(host.name),
                        host.ranks.empty() ? "none" : describe_ranks(host.ranks),
                        show_rate(host.within), show_rate(host.with_others));
    for (const std::string& problem : host.problems)
      problems += printable(fmt::format("The host {} {}", host.name, problem)) + "\n";
  }
  if (findings.all_reduce > 0)
    text += fmt::format("An all-reduce over all the workers runs at {}.\n",
                        show_rate(findings.all_reduce));
  if (!findings.failure.empty())
    problems += fmt::format("The workers failed: {}\n", findings.failure);
  return text + "\n" + (problems.empty() ? "No problem was found.\n" : problems);
}

}  // namespace shardwright::internal
