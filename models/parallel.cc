#include "models/parallel.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <sstream>
#include <utility>

namespace shardwright::models {
namespace {

constexpr int kMaxDegree = 65536;
constexpr std::array<std::string_view, 3> kRecomputeNames = {"none", "selective", "full"};
constexpr std::array<std::string_view, 8> kKeys = {
    "dp", "tp", "pp", "num_micro_batches", "micro_batch_size", "recompute", "zero", "zero_group"};

class Settings {
 public:
  explicit Settings(std::string_view text) : text_(text) {
    std::string cleaned;
    for (unsigned char c : text) {
      if (std::isspace(c) == 0) cleaned += static_cast<char>(std::tolower(c));
    }
    automatic_ = cleaned == "auto";
    if (automatic_) return;
    std::istringstream items(cleaned);
    for (std::string item; std::getline(items, item, ',');) add(item);
    if (values_.empty()) fail("it is empty. Write auto, or degrees such as dp=2,tp=2");
  }

  bool automatic() const { return automatic_; }
  bool has(std::string_view key) const { return values_.contains(key); }

  // 1 if it is left out.
  int number(std::string_view key, bool may_be_open = false) const {
    if (!has(key)) return 1;
    const std::string& text = values_.find(key)->second;
    int value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value > kMaxDegree ||
        (value < 1 && !(may_be_open && value == -1))) {
      fail(fmt::format("{} must be a whole number from 1 to {}{}, not \"{}\"", key, kMaxDegree,
                       may_be_open ? ", or -1" : "", text));
    }
    return value;
  }

  int zero() const {
    if (!has("zero")) return 0;
    const std::string& text = values_.at("zero");
    if (text.size() != 1 || text[0] < '0' || text[0] > '3')
      fail(fmt::format("zero is 0, 1, 2 or 3, not \"{}\"", text));
    return text[0] - '0';
  }

  Recompute recompute() const {
    if (!has("recompute")) return Recompute::kNone;
    const std::string& name = values_.at("recompute");
    const auto* found = std::find(kRecomputeNames.begin(), kRecomputeNames.end(), name);
    if (found == kRecomputeNames.end()) {
      fail(fmt::format("recompute is one of {}, not \"{}\"", fmt::join(kRecomputeNames, ", "),
                       name));
    }
    return static_cast<Recompute>(found - kRecomputeNames.begin());
  }

  [[noreturn]] void fail(std::string_view why) const {
    throw ValueError(fmt::format("parallel \"{}\": {}", text_, why));
  }

 private:
  void add(const std::string& item) {
    if (item.empty()) return;
    const size_t equals = item.find('=');
    const std::string key = item.substr(0, equals);
    if (equals == std::string::npos || std::find(kKeys.begin(), kKeys.end(), key) == kKeys.end()) {
      fail(fmt::format("\"{}\" is not a setting. Write KEY=VALUE, where KEY is one of {}", item,
                       fmt::join(kKeys, ", ")));
    }
    if (!values_.emplace(key, item.substr(equals + 1)).second) fail(key + " is given twice");
  }

  std::string_view text_;
  bool automatic_ = false;
  std::map<std::string, std::string, std::less<>> values_;
};

void fill_degrees(const Settings& settings, int devices, Parallel& parallel) {
  parallel.dp = settings.number("dp", true);
  parallel.tp = settings.number("tp", true);
  parallel.pp = settings.number("pp", true);
  int* open = nullptr;
  int64_t product = 1;
  for (int* degree : {&parallel.dp, &parallel.tp, &parallel.pp}) {
    if (*degree > 0) {
      product *= *degree;
    } else if (std::exchange(open, degree) != nullptr) {
      settings.fail("only one degree may be -1");
    }
  }
  if (product > kMaxDegree) {
    settings.fail(fmt::format("{} devices are past the limit of {}", product, kMaxDegree));
  }
  if (open != nullptr) {
    if (devices == 0) settings.fail("a degree of -1 needs a device count to be taken from");
    if (devices % product != 0) {
      settings.fail(
          fmt::format("the other degrees multiply to {}, which does not divide the {} devices",
                      product, devices));
    }
    *open = static_cast<int>(devices / product);
  } else if (devices != 0 && devices != product) {
    settings.fail(
        fmt::format("the degrees multiply to {}, but there are {} devices. dp * tp * pp must "
                    "equal the device count; one of them may be -1",
                    product, devices));
  }
}

int micro_batches(const Settings& settings, const Parallel& parallel, int64_t global_batch) {
  const int64_t each = (global_batch + parallel.dp - 1) / parallel.dp;
  if (settings.has("micro_batch_size")) {
    if (settings.has("num_micro_batches"))
      settings.fail("give num_micro_batches or micro_batch_size, not both");
    const int size = settings.number("micro_batch_size");
    return static_cast<int>(std::min<int64_t>((each + size - 1) / size, kMaxDegree));
  }
  if (!settings.has("num_micro_batches")) {
    // Enough to keep a pipeline mostly busy, and to give every rank a whole number of sequences.
    int64_t count = parallel.pp == 1 ? 1 : std::clamp<int64_t>(each, 1, int64_t{4} * parallel.pp);
    while (count > parallel.pp && each % count != 0) --count;
    return static_cast<int>(count);
  }
  const int count = settings.number("num_micro_batches");
  if (count > global_batch) {
    settings.fail(fmt::format("{} micro-batches are more than the {} sequences of a step", count,
                              global_batch));
  }
  return count;
}

}  // namespace

Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch) {
  const Settings settings(text);
  if (devices < 0) settings.fail(fmt::format("{} is not a device count", devices));
  if (settings.automatic()) return {.automatic = true, .dp = std::max(devices, 1)};
  Parallel parallel{.recompute = settings.recompute()};
  fill_degrees(settings, devices, parallel);
  parallel.zero = settings.zero();
  if (settings.has("zero_group")) {
    parallel.zero_group = settings.number("zero_group");
    if (parallel.zero == 0 || parallel.dp % parallel.zero_group != 0)
      settings.fail(
          fmt::format("zero_group needs a zero of 1 to 3, and must divide dp={}", parallel.dp));
  }
  parallel.num_micro_batches = micro_batches(settings, parallel, global_batch);
  return parallel;
}

std::string to_string(const Parallel& parallel) {
  std::string text = fmt::format("dp={},tp={},pp={},num_micro_batches={},recompute={}", parallel.dp,
                                 parallel.tp, parallel.pp, parallel.num_micro_batches,
                                 kRecomputeNames.at(static_cast<size_t>(parallel.recompute)));
  if (parallel.zero > 0) text += fmt::format(",zero={}", parallel.zero);
  if (parallel.zero_group > 0) text += fmt::format(",zero_group={}", parallel.zero_group);
  return text;
}

}  // namespace shardwright::models
