#include "core/graph/parallel.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <sstream>
#include <utility>

#include "core/base/error.h"

namespace shardwright {
namespace internal {
namespace {

constexpr int kMaxDegree = 65536;
constexpr std::array<std::string_view, 13> kParallelKeys = {"dp",
                                                            "tp",
                                                            "pp",
                                                            "cp",
                                                            "ep",
                                                            "sp",
                                                            "num_micro_batches",
                                                            "micro_batch_size",
                                                            "virtual",
                                                            "schedule",
                                                            "recompute",
                                                            "zero",
                                                            "zero_group"};

// The KEY=VALUE items of a text.
class ParallelText {
 public:
  explicit ParallelText(std::string_view text) : text_(text) {
    std::string cleaned;
    for (unsigned char c : text) {
      if (std::isspace(c) == 0) cleaned += static_cast<char>(std::tolower(c));
    }

    std::istringstream items(cleaned);
    for (std::string item; std::getline(items, item, ',');) add(item);
    if (values_.empty() && !automatic_)
      fail("it is empty. Write auto, or degrees such as dp=2,tp=2");
  }

  bool automatic() const { return automatic_; }
  bool has(std::string_view key) const { return values_.contains(key); }

  // Returns 1 for a key that is left out.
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

  std::optional<int> given(std::string_view key) const {
    return has(key) ? std::optional(number(key)) : std::nullopt;
  }

  // The position of the key's value among `words`.
  template <typename Value, size_t kCount>
  std::optional<Value> word(std::string_view key,
                            const std::array<std::string_view, kCount>& words) const {
    if (!has(key)) return std::nullopt;
    const std::string& text = values_.find(key)->second;
    const auto found = std::find(words.begin(), words.end(), text);
    if (found == words.end()) {
      fail(fmt::format("{} is {} or {}, not \"{}\"", key,
                       fmt::join(words.begin(), words.end() - 1, ", "), words.back(), text));
    }
    return static_cast<Value>(found - words.begin());
  }

  [[noreturn]] void fail(std::string_view why) const {
    throw ValueError(fmt::format("parallel \"{}\": {}", text_, why));
  }

 private:
  void add(const std::string& item) {
    automatic_ |= item == "auto";
    if (item.empty() || item == "auto") return;
    const size_t equals = item.find('=');
    const std::string key = item.substr(0, equals);
    if (equals == std::string::npos ||
        std::find(kParallelKeys.begin(), kParallelKeys.end(), key) == kParallelKeys.end()) {
      fail(fmt::format("\"{}\" is not a setting. Write KEY=VALUE, where KEY is one of {}", item,
                       fmt::join(kParallelKeys, ", ")));
    }
    if (!values_.emplace(key, item.substr(equals + 1)).second) fail(key + " is given twice");
  }

  std::string_view text_;
  bool automatic_ = false;
  std::map<std::string, std::string, std::less<>> values_;
};

void fill_degrees(const ParallelText& settings, int devices, Parallel& parallel) {
  parallel.dp = settings.number("dp", true);
  parallel.tp = settings.number("tp", true);
  parallel.pp = settings.number("pp", true);
  parallel.cp = settings.number("cp", true);
  parallel.ep = settings.number("ep", true);
  const bool has_open = std::min({parallel.tp, parallel.pp, parallel.cp, parallel.ep}) < 0;
  if (devices > 0 && !settings.has("dp") && !has_open) parallel.dp = -1;
  int* open = nullptr;
  int64_t product = 1;
  for (int* degree : {&parallel.dp, &parallel.tp, &parallel.pp, &parallel.cp, &parallel.ep}) {
    if (*degree > 0) {
      if (product <= kMaxDegree) product *= *degree;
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
      settings.fail(fmt::format(
          "the degrees that are given multiply to {}, which does not divide the {} devices",
          product, devices));
    }
    *open = static_cast<int>(devices / product);
  } else if (parallel.dp % parallel.ep == 0 && devices == product / parallel.ep) {
    parallel.dp /= parallel.ep;  // This dp has counted the experts' ranks, as Megatron-LM's does.
  } else if (devices != 0 && devices != product) {
    settings.fail(
        fmt::format("the degrees multiply to {}, but there are {} devices. They must "
                    "equal the device count; one of them may be -1",
                    product, devices));
  }
}

Degrees choices_in(const ParallelText& settings) {
  const auto degree = [&](std::string_view key) {
    return settings.automatic() ? settings.given(key) : std::nullopt;
  };
  return {.dp = degree("dp"),
          .tp = degree("tp"),
          .pp = degree("pp"),
          .cp = degree("cp"),
          .ep = degree("ep"),
          .sp = settings.word<bool>("sp", std::array<std::string_view, 2>{"0", "1"}),
          .virtual_stages = settings.given("virtual"),
          .num_micro_batches = settings.given("num_micro_batches"),
          .micro_batch_size = settings.given("micro_batch_size"),
          .recompute = settings.word<Recompute>("recompute", kRecomputeNames),
          .zero = settings.word<int>("zero", std::array<std::string_view, 4>{"0", "1", "2", "3"}),
          .zero_group = settings.given("zero_group"),
          .pipeline_schedule = settings.word<PipelineSchedule>("schedule", kScheduleNames)};
}

Degrees overridden(Degrees given, const Degrees& overrides) {
  const auto take = [&](auto choice) {
    if (overrides.*choice) given.*choice = overrides.*choice;
  };
  if (overrides.num_micro_batches || overrides.micro_batch_size)
    given.num_micro_batches = given.micro_batch_size = std::nullopt;
  if (overrides.zero == 0) given.zero_group.reset();
  for (const auto choice : {&Degrees::dp, &Degrees::tp, &Degrees::pp, &Degrees::cp, &Degrees::ep,
                            &Degrees::virtual_stages, &Degrees::num_micro_batches,
                            &Degrees::micro_batch_size, &Degrees::zero, &Degrees::zero_group})
    take(choice);
  take(&Degrees::sp);
  take(&Degrees::recompute);
  take(&Degrees::pipeline_schedule);
  return given;
}

// With "auto" and no device count, there are as many devices as the given degrees need.
int fewest_devices_for(const ParallelText& settings, const Degrees& given) {
  int64_t count = 1;
  for (const std::optional<int> degree : {given.dp, given.tp, given.pp, given.cp, given.ep}) {
    count *= degree.value_or(1);
    if (count > kMaxDegree)
      settings.fail(fmt::format("{} devices are past the limit of {}", count, kMaxDegree));
  }
  return static_cast<int>(count);
}

int count_micro_batches(const Parallel& parallel, int64_t global_batch) {
  if (parallel.given.num_micro_batches) return *parallel.given.num_micro_batches;
  const int sharing = parallel.dp * parallel.ep;
  const int64_t each = (global_batch + sharing - 1) / sharing;
  if (const std::optional<int> size = parallel.given.micro_batch_size)
    return static_cast<int>(std::min<int64_t>((each + *size - 1) / *size, kMaxDegree));
  // Enough to keep a pipeline mostly busy, and to give every rank a whole number of sequences.
  int64_t count = parallel.pp == 1 ? 1 : std::clamp<int64_t>(each, 1, int64_t{4} * parallel.pp);
  while (count > parallel.pp && each % count != 0) --count;
  return static_cast<int>(count);
}

// Refuses a list whose items contradict each other or the batch.
void check_list(const ParallelText& settings, const Parallel& parallel, int64_t global_batch) {
  if (settings.number("virtual") > 1 && parallel.pp == 1)
    settings.fail("virtual needs a pp of 2 or more");
  const int replicas = parallel.dp * parallel.ep * parallel.cp;
  if (settings.has("zero_group") && parallel.zero_group > 0 &&
      (parallel.zero == 0 || replicas % parallel.zero_group != 0)) {
    settings.fail(fmt::format("zero_group needs a zero of 1 to 3, and must divide {}={}",
                              replicas == parallel.dp ? "dp" : "dp * cp * ep", replicas));
  }
  if (settings.has("micro_batch_size") && settings.has("num_micro_batches"))
    settings.fail("give num_micro_batches or micro_batch_size, not both");
  if (const int count = settings.number("num_micro_batches");
      count > global_batch && count == parallel.num_micro_batches) {
    settings.fail(fmt::format("{} micro-batches are more than the {} sequences of a step", count,
                              global_batch));
  }
}

}  // namespace

Parallel parse_parallel(std::string_view text, int devices, int64_t global_batch,
                        const Degrees& overrides) {
  const ParallelText settings(text);
  if (devices < 0) settings.fail(fmt::format("{} is not a device count", devices));
  Parallel parallel{.automatic = settings.automatic(),
                    .given = overridden(choices_in(settings), overrides)};
  Degrees& given = parallel.given;
  if (parallel.automatic) {
    parallel.dp = devices > 0 ? devices : fewest_devices_for(settings, given);
    return parallel;
  }
  fill_degrees(settings, devices, parallel);
  given.dp = parallel.dp;
  given.tp = parallel.tp;
  given.pp = parallel.pp;
  given.cp = parallel.cp;
  given.ep = parallel.ep;
  parallel.sp = given.sp.value_or(false) && parallel.tp > 1;
  parallel.virtual_stages = given.virtual_stages.value_or(1);
  parallel.recompute = given.recompute.value_or(Recompute::kNone);
  parallel.zero = given.zero.value_or(0);
  parallel.zero_group = given.zero_group.value_or(0);
  parallel.pipeline_schedule = given.pipeline_schedule.value_or(
      parallel.virtual_stages > 1 ? PipelineSchedule::kInterleaved : PipelineSchedule::kOneFOneB);
  parallel.num_micro_batches = count_micro_batches(parallel, global_batch);
  check_list(settings, parallel, global_batch);
  return parallel;
}

std::string text_with_open_dp(const Parallel& parallel) {
  const Degrees& given = parallel.given;
  std::string text = parallel.automatic ? "auto" : "dp=-1";
  const auto add = [&](std::string_view key, std::optional<int> value) {
    if (value) text += fmt::format(",{}={}", key, *value);
  };
  if (parallel.automatic) add("dp", given.dp);
  for (const auto& [key, degree] :
       {std::pair{"tp", given.tp}, {"pp", given.pp}, {"cp", given.cp}, {"ep", given.ep}}) {
    if (parallel.automatic || degree > 1) add(key, degree);
  }
  add("sp", given.sp);
  add("virtual", given.virtual_stages);
  add("num_micro_batches", given.num_micro_batches);
  add("micro_batch_size", given.micro_batch_size);
  add("zero", given.zero);
  if (given.zero_group > 0) add("zero_group", given.zero_group);
  if (given.recompute) text += fmt::format(",recompute={}", name_of(*given.recompute));
  if (given.pipeline_schedule)
    text += fmt::format(",schedule={}", name_of(*given.pipeline_schedule));
  return text;
}

Parallel fit_to_model(Parallel parallel, const ModelSizes& sizes) {
  if (parallel.automatic) return parallel;
  if (parallel.ep > std::max<int64_t>(sizes.experts, 1)) {
    throw ValueError(
        fmt::format("ep={} is more than the model's {} experts", parallel.ep, sizes.experts));
  }
  if (sizes.heads > 0 && int64_t{parallel.tp} * parallel.cp > sizes.heads) {
    throw ValueError(
        fmt::format("{0}={1} is more than the model's {2} attention heads, which would leave "
                    "devices idle. Use at most {0}={2}.",
                    parallel.cp > 1 ? "tp*cp" : "tp", parallel.tp * parallel.cp, sizes.heads));
  }
  if (parallel.pipeline_schedule == PipelineSchedule::kInterleaved && parallel.pp > 1 &&
      parallel.virtual_stages == 1 && !parallel.given.virtual_stages &&
      sizes.layers >= 2 * int64_t{parallel.pp}) {
    parallel.virtual_stages = 2;
  }
  const int64_t stages = int64_t{parallel.pp} * parallel.virtual_stages;
  if (sizes.layers > 0 && parallel.pp > 1 && stages > sizes.layers) {
    throw ValueError(
        fmt::format("{0}={1} is more than the model's {2} layers, and a stage needs at least "
                    "one. Use at most {0}={2}.",
                    parallel.virtual_stages > 1 ? "pp*virtual" : "pp", stages, sizes.layers));
  }
  return parallel;
}

}  // namespace internal

std::string to_string(const Parallel& parallel) {
  return internal::describe(
      Degrees{parallel.dp, parallel.tp, parallel.pp, parallel.cp, parallel.ep, parallel.sp,
              parallel.virtual_stages, parallel.num_micro_batches, std::nullopt, parallel.recompute,
              parallel.zero, parallel.zero_group, parallel.pipeline_schedule});
}

}  // namespace shardwright
