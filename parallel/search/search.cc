#include "parallel/search/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <set>

#include "core/base/units.h"
#include "parallel/cost/overhead.h"
#include "parallel/explain/degrees.h"
#include "parallel/search/candidates.h"
#include "parallel/search/marking.h"

namespace shardwright::internal {
namespace {

// A graph of so few nodes is searched thoroughly.
constexpr size_t kSmallGraph = 24;
// Trials are limited by count and not by time, so that the result repeats.
constexpr int64_t kNodesToTry = 7200;
constexpr int64_t kRoundsForAFit = 6;
constexpr int64_t kMostTrials = 300;
constexpr int64_t kTrialsAtOnce = 2;
constexpr size_t kMostRivals = 5;

// The options that plan a marked graph as `degrees` say.
PlanOptions chosen(PlanOptions options, const Degrees& degrees) {
  options.num_micro_batches = degrees.num_micro_batches.value_or(1);
  options.pipeline_schedule = degrees.pipeline_schedule.value_or(PipelineSchedule::kOneFOneB);
  options.virtual_stages = degrees.virtual_stages.value_or(0);
  options.zero = degrees.zero.value_or(0);
  options.zero_group = degrees.zero_group.value_or(0);
  return options;
}

// What a limit leaves for an arena. 0 is no limit.
int64_t left_of(int64_t limit, int64_t overhead) {
  return limit == 0 ? 0 : std::max<int64_t>(limit - overhead, 1);
}

// A candidate that has really been planned and simulated, or that the planner has refused.
struct Trial {
  const Candidate* candidate = nullptr;
  std::optional<Plan> plan = std::nullopt;
  std::exception_ptr refusal = nullptr;
  StepTime time = {};
  int64_t bytes = 0;     // Of its arena.
  int64_t overhead = 0;  // The other bytes that count against the limit.

  int64_t needed() const { return bytes + overhead; }
};

class Search {
 public:
  // Candidates are listed for estimates within `listing_limit`, and trials must be within `limit`.
  Search(const Planned& request, const SearchGraph& graph, const Degrees& fixed,
         const Cluster& cluster, int64_t limit, int64_t listing_limit, bool quick)
      : request_(request),
        graph_(graph),
        cluster_(cluster),
        limit_(limit),
        thorough_(!quick && graph.parts.size() + graph.repeated_nodes <= kSmallGraph),
        budget_(quick ? 1
                      : std::clamp<int64_t>(
                            kNodesToTry / std::max<int64_t>(std::ssize(graph.ir->nodes), 1),
                            kTrialsAtOnce, kMostTrials) /
                            kTrialsAtOnce),
        found_(list_candidates(graph, request.options, fixed, cluster, listing_limit, thorough_)),
        tried_(found_.list.size()) {}

  const Candidates& found() const { return found_; }
  const std::vector<Trial>& trials() const { return trials_; }
  bool fits(const Trial& trial) const {
    return trial.plan && (limit_ == 0 || trial.needed() <= limit_);
  }
  // The largest estimate that would fit, by the worst that the trials have shown.
  int64_t corrected_limit() const {
    int64_t overhead = 0;
    for (const Trial& trial : trials_) overhead = std::max(overhead, trial.overhead);
    const double room = static_cast<double>(left_of(limit_, overhead)) / shortfall_;
    return static_cast<int64_t>(std::ceil(room));
  }

  // Returns the quickest trial that fits, or null. It passes its budget only while none fits.
  const Trial* run() {
    for (; rounds_ < budget_ + (best() == nullptr ? kRoundsForAFit : 0); ++rounds_) {
      std::vector<std::future<Trial>> running;
      std::set<int> families;
      for (int next = 0;
           std::ssize(running) < kTrialsAtOnce && (next = likeliest(families)) >= 0;) {
        tried_[next] = true;
        if (!thorough_) families.insert(found_.list[next].family);
        running.push_back(
            std::async(std::launch::async, [this, next] { return attempt(found_.list[next]); }));
      }
      if (running.empty()) break;
      for (std::future<Trial>& trial : running) record(trial.get());
    }
    return best();
  }

  // The trial that needs the least memory, after one of the leanest candidate.
  const Trial* nearest_miss() {
    const Candidate* least = nullptr;
    for (const Candidate& each : found_.list) {
      if (!is_refused(each) && (least == nullptr || each.estimate.bytes < least->estimate.bytes))
        least = &each;
    }
    if (least != nullptr && !tried_[least - found_.list.data()]) record(attempt(*least));
    const Trial* nearest = nullptr;
    for (const Trial& trial : trials_) {
      if (trial.plan && (nearest == nullptr || trial.needed() < nearest->needed()))
        nearest = &trial;
    }
    return nearest;
  }

  bool refuses_micro_batches() const { return refuses_micro_batches_; }

  // The other trials, the best candidate of each family that had none, and the quickest candidate
  // that is too large.
  std::vector<Rival> rivals(const Trial& winner) const {
    std::vector<Rival> all;
    for (const Trial& trial : trials_) {
      if (trial.plan && &trial != &winner)
        all.push_back({parallel_text(trial.candidate->degrees), trial.time, trial.bytes, true,
                       left_of(limit_, trial.overhead)});
    }
    std::set<int> families;
    for (const Trial& trial : trials_) families.insert(trial.candidate->family);
    for (const Candidate& each : found_.list) {
      const bool too_large = limit_ > 0 && each.estimate.bytes > static_cast<double>(limit_);
      const bool loses = too_large ? all.size() == trials_.size() - 1
                                   : each.estimate.time.total() > winner.time.total();
      if (loses && !is_refused(each) && families.insert(each.family).second)
        all.push_back({parallel_text(each.degrees), each.estimate.time,
                       static_cast<int64_t>(each.estimate.bytes), false, limit_});
    }
    std::ranges::stable_sort(all, {}, [](const Rival& rival) { return rival.time.total(); });
    std::set<std::string> seen = {parallel_text(winner.candidate->degrees)};
    std::erase_if(all, [&](const Rival& rival) { return !seen.insert(rival.parallel).second; });
    all.resize(std::min(all.size(), kMostRivals));
    return all;
  }

 private:
  // Simulated figures over estimated ones.
  struct Ratios {
    double seconds = 1;
    double bytes = 1;
    int64_t overhead = 0;  // Estimates leave it out, so it is added.
  };

  Trial attempt(const Candidate& candidate) const {
    Trial trial{&candidate};
    const MarkChoices choices = {
        .shardings = candidate.follows_marks ? nullptr : candidate.shardings.get(),
        .division = candidate.division,
        .stage_starts = candidate.estimate.starts,
        .recompute = candidate.degrees.recompute.value_or(Recompute::kNone)};
    Planned request = request_;
    request.graph = with_marks(*request_.graph, marks_of(graph_, choices));
    request.options = chosen(request_.options, candidate.degrees);
    request.is_trial = true;
    try {
      const Plan& plan = trial.plan.emplace(fulfil(std::move(request)));
      trial.time = simulate(*PlanAccess::get(plan).data, cluster_);
      trial.bytes = plan.peak_bytes();
      // The options' `memory` limits the arena alone, and a device's has to hold the rest too.
      if (request_.options.memory == 0)
        trial.overhead = overhead_of(*PlanAccess::get(plan).data, cluster_).bytes();
    } catch (const PlanError&) {
      trial.plan.reset();
      trial.refusal = std::current_exception();
    }
    return trial;
  }

  void record(Trial trial) {
    const Candidate& candidate = *trial.candidate;
    if (trial.plan) {
      const Ratios own = {
          trial.time.total() / candidate.estimate.time.total(),
          static_cast<double>(trial.bytes) / std::max(candidate.estimate.bytes, 1.0),
          trial.overhead};
      const auto [entry, is_new] = ratios_.try_emplace(candidate.family, own);
      entry->second = {std::min(entry->second.seconds, own.seconds), own.bytes, own.overhead};
      least_ratio_ = std::min(least_ratio_, own.seconds);
      least_overhead_ = std::min(least_overhead_.value_or(own.overhead), own.overhead);
      if (!fits(trial)) shortfall_ = std::max(shortfall_, own.bytes);
    } else if (candidate.pipeline.micro_batches > 1) {
      refuses_micro_batches_ = true;  // As for a batch norm, which needs the whole batch at once.
    }
    trials_.push_back(std::move(trial));
  }

  bool is_refused(const Candidate& candidate) const {
    return refuses_micro_batches_ && candidate.pipeline.micro_batches > 1;
  }

  // A later trial must be quicker by more than rounding, since simpler plans come first.
  const Trial* best() const {
    const Trial* best = nullptr;
    for (const Trial& trial : trials_) {
      if (fits(trial) && (best == nullptr || trial.time.total() < best->time.total() * (1 - 1e-9)))
        best = &trial;
    }
    return best;
  }

  // The candidate that may well be quickest, by its estimate and by how far off its family's have
  // been. A family that has had no trial gets the benefit of the doubt. -1 if none can win.
  int likeliest(const std::set<int>& busy) const {
    const double doubt = thorough_ ? 0.5 : 0.98;
    const Trial* leader = best();
    const bool is_late = leader == nullptr && rounds_ >= budget_;
    double least = leader == nullptr ? HUGE_VAL : leader->time.total();
    int found = -1;
    for (int c = 0; c < std::ssize(found_.list); ++c) {
      const Candidate& each = found_.list[c];
      if (tried_[c] || is_refused(each) || busy.contains(each.family)) continue;
      Ratios ratios = {(least_ratio_ == HUGE_VAL ? 1 : least_ratio_) * doubt,
                       is_late ? shortfall_ : doubt, is_late ? least_overhead_.value_or(0) : 0};
      if (const auto known = ratios_.find(each.family); known != ratios_.end() && !thorough_)
        ratios = {known->second.seconds * (1 + doubt) / 2, known->second.bytes,
                  known->second.overhead};
      if (limit_ > 0 &&
          each.estimate.bytes * ratios.bytes > static_cast<double>(limit_ - ratios.overhead))
        continue;
      if (const double seconds = each.estimate.time.total() * ratios.seconds; seconds < least) {
        least = seconds;
        found = c;
      }
    }
    return found;
  }

  const Planned& request_;
  const SearchGraph& graph_;
  const Cluster& cluster_;
  int64_t limit_;
  bool thorough_;
  int64_t budget_;  // The number of rounds, in each of which a few trials run at once.
  int64_t rounds_ = 0;
  Candidates found_;
  std::vector<bool> tried_;
  std::vector<Trial> trials_;
  std::map<int, Ratios> ratios_;   // By family.
  double least_ratio_ = HUGE_VAL;  // Of seconds, over all trials.
  double shortfall_ = 1;           // The largest ratio of bytes among the trials that did not fit.
  std::optional<int64_t> least_overhead_;
  bool refuses_micro_batches_ = false;
};

// Runs a new `search`. Leaner candidates are listed only where the others seem not to fit, but
// estimates leave overhead out and may be too low. So if nothing fits, it lists a second time.
const Trial* run_search(std::optional<Search>& search, const Planned& request,
                        const SearchGraph& graph, const Degrees& fixed, const Cluster& cluster,
                        int64_t limit, bool quick) {
  const Trial* winner = search.emplace(request, graph, fixed, cluster, limit, limit, quick).run();
  const int64_t corrected = search->corrected_limit();
  if (winner != nullptr || corrected >= limit || search->refuses_micro_batches()) return winner;
  return search.emplace(request, graph, fixed, cluster, limit, corrected, quick).run();
}

// The smallest count of the form 2^n or 3 * 2^n on which a plan fits, with more hosts of the same
// kind. It returns 0 once more devices no longer lower the estimates.
int fewest_devices(Planned request, const SearchGraph& graph, Degrees fixed, Cluster cluster,
                   int64_t limit) {
  constexpr double kHelps = 0.97;
  constexpr int kPatience = 3;
  fixed.dp = fixed.tp = fixed.pp = fixed.cp = fixed.ep = fixed.virtual_stages = fixed.zero_group =
      std::nullopt;
  double least = HUGE_VAL;
  int& devices = request.options.devices;
  for (int idle = 0; idle < kPatience;) {
    const auto power = static_cast<int>(std::bit_floor(static_cast<unsigned>(devices)));
    devices = devices < power + power / 2 ? power + power / 2 : 2 * power;
    if (devices > kMaxDevices) break;
    if (graph.marked_stages > 0 && devices % graph.marked_stages != 0) continue;
    cluster.nodes = (devices + cluster.devices_per_node - 1) / cluster.devices_per_node;
    std::optional<Search> search;
    if (run_search(search, request, graph, fixed, cluster, limit, /*quick=*/true) != nullptr)
      return devices;
    const double before = least;
    for (const Candidate& each : search->found().list) least = std::min(least, each.estimate.bytes);
    idle = least < before * kHelps ? 0 : idle + 1;
  }
  return 0;
}

Plan finished(const Plan& trial, SearchReport report) {
  auto planned = std::make_shared<Planned>(PlanAccess::get(trial));
  check_plan(*planned->data);
  planned->is_trial = false;
  planned->parallel = parallel_text(report.degrees);
  planned->search = std::make_shared<const SearchReport>(std::move(report));
  return PlanAccess::make(std::move(planned));
}

[[noreturn]] void refuse_request(Planned request, const Degrees& fixed, const Search& search) {
  if (!search.trials().empty()) std::rethrow_exception(search.trials()[0].refusal);
  // If the marks are at fault, planning them as they are says how.
  request.options = chosen(request.options, {});
  fulfil(request);
  throw PlanError(fmt::format(
      "the graph cannot be distributed over {} device(s) as {}. It has too few matmuls for "
      "so many stages, or its marks say otherwise.",
      request.options.devices, describe(fixed)));
}

}  // namespace

Cluster cluster_of(const PlanOptions& options) {
  Cluster cluster = find_cluster(options.cluster, options.device, options.devices, options.gpu);
  // NVIDIA's data sheets give TF32 half the rate of 16-bit floats.
  if (target_of(options).tf32) cluster.rates.matrix_tf32 = cluster.rates.matrix_16 / 2;
  return cluster;
}

Degrees fixed_choices(const PlanOptions& options) {
  Degrees fixed = options.fixed;
  const auto fix = [](auto& choice, auto value, auto usual) {
    if (value != usual && !choice) choice = value;
  };
  fix(fixed.num_micro_batches, options.num_micro_batches, 1);
  fix(fixed.pipeline_schedule, options.pipeline_schedule, PipelineSchedule::kOneFOneB);
  fix(fixed.virtual_stages, options.virtual_stages, 0);
  fix(fixed.zero, options.zero, 0);
  fix(fixed.zero_group, options.zero_group, 0);
  for (const std::optional<int> count :
       {fixed.dp, fixed.tp, fixed.pp, fixed.cp, fixed.ep, fixed.virtual_stages,
        fixed.num_micro_batches, fixed.micro_batch_size}) {
    if (count.value_or(1) < 1)
      throw ValueError(
          fmt::format("a degree or a count must be at least 1, not {}", count.value_or(1)));
  }
  return fixed;
}

std::string parallel_text(const Degrees& degrees) {
  const std::string text = describe(degrees);
  return degrees.dp ? text : "marks," + text.substr(text.find("pp="));
}

Plan search_plan(Planned request) {
  Degrees fixed = fixed_choices(request.options);
  SearchReport report{request.graph, request.options};
  request.options = chosen(request.options, fixed);
  PlanOptions checked = request.options;
  checked.zero = fixed.zero.value_or(1);
  check_request(*request.graph, request.outputs, checked);
  Cluster cluster = cluster_of(request.options);
  if (request.gpu_memory > 0) cluster.memory = request.gpu_memory;
  const int64_t limit = request.options.memory > 0
                            ? request.options.memory
                            : room_for_arena(cluster, request.options.devices);
  const SearchGraph graph = search_graph_of(*request.graph, request.outputs, request.options);
  std::optional<Search> search;
  const Trial* winner = run_search(search, request, graph, fixed, cluster, limit, /*quick=*/false);
  if (search->refuses_micro_batches() && !fixed.num_micro_batches && !fixed.micro_batch_size) {
    fixed.num_micro_batches = 1;
    winner = run_search(search, request, graph, fixed, cluster, limit, /*quick=*/false);
  }
  if (winner == nullptr) winner = search->nearest_miss();
  if (winner == nullptr) refuse_request(request, fixed, *search);
  report.degrees = winner->candidate->degrees;
  report.limit = left_of(limit, winner->overhead);
  report.fits = search->fits(*winner);
  if (!report.fits) report.fewest_devices = fewest_devices(request, graph, fixed, cluster, limit);
  report.rivals = search->rivals(*winner);
  report.considered = search->found().considered;
  report.simulated = static_cast<int>(search->trials().size());
  report.repeated_nodes = graph.repeated_nodes;
  report.exact = search->found().exact;
  return finished(winner->plan.value(), std::move(report));
}

std::string describe_miss(const Plan& plan, int64_t limit) {
  const std::shared_ptr<const SearchReport>& report = PlanAccess::get(plan).search;
  const std::string need = fmt::format("{} a rank, and the limit is {}",
                                       show_bytes(static_cast<double>(plan.peak_bytes())),
                                       show_bytes(static_cast<double>(limit)));
  if (!report) return fmt::format("the plan needs {}. The mode auto looks for one that fits", need);
  return fmt::format("no plan fits on {} device(s). The nearest is {}, which needs {}. {}",
                     plan.devices(), layout_text_of(plan).degrees, need,
                     report->fewest_devices > 0
                         ? fmt::format("One fits on {} devices", report->fewest_devices)
                         : "More devices would not be enough");
}

Plan require_memory(Plan plan) {
  const std::shared_ptr<const SearchReport>& report = PlanAccess::get(plan).search;
  const int64_t limit = report ? report->limit : plan.options().memory;
  if (limit > 0 && plan.peak_bytes() > limit) throw PlanError(describe_miss(plan, limit) + ".");
  return plan;
}

}  // namespace shardwright::internal
