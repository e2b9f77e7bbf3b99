#include "parallel/search/candidates.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "parallel/pipeline/stages.h"
#include "parallel/search/axis_roles.h"
#include "parallel/search/meshes.h"

namespace shardwright::internal {
namespace {

constexpr size_t kMostMicroBatchCounts = 8;
constexpr int kMostSearchedVirtualStages = 12;
constexpr size_t kMostListedShardings = 1500;
// How far behind in time or over in memory an estimate may be and still be listed.
constexpr double kSlack = 1.1;
constexpr double kThoroughSlack = 1.5;
constexpr double kSurelyFits = 0.9;

// A candidate whose schedule, virtual stages and stage boundaries are still open, with lower
// bounds.
struct PartialCandidate {
  Candidate candidate;
  std::vector<UnitCost> costs;
  double least_seconds = 0;
  double least_bytes = 0;
};

template <typename Value>
std::vector<Value> one_or(std::optional<Value> fixed, std::vector<Value> all) {
  return fixed ? std::vector{*fixed} : all;
}

class CandidateLister {
 public:
  CandidateLister(const SearchGraph& graph, const PlanOptions& options, const Degrees& fixed,
                  const Cluster& cluster, int64_t limit, bool thorough)
      : graph_(graph),
        options_(options),
        fixed_(fixed),
        cluster_(cluster),
        limit_(static_cast<double>(limit)),
        thorough_(thorough),
        slack_(thorough ? kThoroughSlack : kSlack) {}

  Candidates run() {
    for (int pipeline_ranks : divisors_of(options_.devices)) {
      if (fixed_.pp.value_or(pipeline_ranks) != pipeline_ranks ||
          (virtual_stages_[pipeline_ranks] = virtual_stages_for(pipeline_ranks)).empty())
        continue;
      try {
        add_meshes(pipeline_ranks, constraints_of(graph_, options_.devices / pipeline_ranks));
      } catch (const DevicesDoNotFit&) {
        continue;  // Another number of pipeline ranks may suit the marks.
      }
    }
    // The likeliest go first, and so rule out most of the others.
    std::ranges::stable_sort(partials_, {}, &PartialCandidate::least_seconds);
    for (PartialCandidate& partial : partials_) add_pipelines(partial);
    std::erase_if(found_.list, [&](const Candidate& each) {
      return is_hopeless(each.estimate.time.total(), each.estimate.bytes);
    });
    std::ranges::stable_sort(found_.list, {},
                             [](const Candidate& each) { return each.estimate.time.total(); });
    return std::move(found_);
  }

 private:
  std::vector<int> virtual_stages_for(int pipeline_ranks) const {
    if (const int marked = graph_.marked_stages; marked > 0) {
      return count_pipeline_ranks(*graph_.ir, options_).first == pipeline_ranks
                 ? std::vector{marked / pipeline_ranks}
                 : std::vector<int>();
    }
    const int64_t units = std::ssize(graph_.fine.units);
    if (fixed_.virtual_stages) {
      const int virtual_stages = *fixed_.virtual_stages;
      return int64_t{pipeline_ranks} * virtual_stages <= units &&
                     (pipeline_ranks > 1 || virtual_stages == 1)
                 ? std::vector{virtual_stages}
                 : std::vector<int>();
    }
    std::vector<int> virtual_stages;
    if (pipeline_ranks <= units) virtual_stages.push_back(1);
    const bool interleaves = pipeline_ranks > 1 && options_.optimizer &&
                             fixed_.pipeline_schedule != PipelineSchedule::kGPipe &&
                             fixed_.pipeline_schedule != PipelineSchedule::kOneFOneB;
    for (int more = 2; interleaves && more <= kMostSearchedVirtualStages &&
                       pipeline_ranks * more <= std::ssize(graph_.coarse.units);
         ++more)
      virtual_stages.push_back(more);
    return virtual_stages;
  }

  // The counts that give each of `sharing` ranks whole samples, in descending order.
  std::vector<int> micro_batch_counts(int64_t sharing) const {
    const int64_t each = (graph_.batch + sharing - 1) / sharing;
    if (fixed_.num_micro_batches) return {*fixed_.num_micro_batches};
    if (const auto size = fixed_.micro_batch_size)
      return {static_cast<int>(std::min<int64_t>((each + *size - 1) / *size, kMaxMicroBatches))};
    std::vector<int> counts = divisors_of(each);
    std::erase_if(counts, [](int count) { return count > kMaxMicroBatches; });
    while (counts.size() > kMostMicroBatchCounts) {
      // Drops the one whose neighbours are nearest each other.
      const auto gap = [&](size_t i) { return static_cast<double>(counts[i + 1]) / counts[i - 1]; };
      size_t closest = 1;
      for (size_t i = 2; i + 1 < counts.size(); ++i) closest = gap(i) < gap(closest) ? i : closest;
      counts.erase(counts.begin() + static_cast<int64_t>(closest));
    }
    std::ranges::reverse(counts);
    return counts;
  }

  std::vector<Zero> zeros_for(const NamedMesh& named, int ranks, const Timing& timing) const {
    const int tp = named.degrees.tp.value_or(1);
    if (ranks == tp) return {{fixed_.zero.value_or(0), fixed_.zero_group.value_or(0)}};
    const auto in_node = static_cast<int>(timing.ranks_per_node() / tp);
    const bool has_nodes = in_node > 1 && ranks / tp > in_node && ranks / tp % in_node == 0;
    std::vector<Zero> zeros;
    for (int level :
         one_or(fixed_.zero, options_.optimizer ? std::vector{0, 1, 2, 3} : std::vector{0, 3})) {
      if (level == 0 && fixed_.zero_group.value_or(0) > 0) continue;
      zeros.push_back({level, fixed_.zero_group.value_or(0)});
      if (level >= 2 && has_nodes && !fixed_.zero_group) zeros.push_back({level, in_node});
    }
    return zeros;
  }

  void add_meshes(int pipeline_ranks, const Constraints& constraints) {
    const int ranks = options_.devices / pipeline_ranks;
    const Timing timing(cluster_, options_.devices, ranks);
    const Estimator estimator(graph_, options_, timing);

    for (const NamedMesh& named : list_meshes(graph_, ranks, fixed_, constraints, thorough_)) {
      Candidate base{.degrees = named.degrees, .pipeline = {pipeline_ranks}, .family = families_++};
      base.degrees.pp = pipeline_ranks;
      const int64_t sharing = named.degrees.dp
                                  ? int64_t{*named.degrees.dp} * named.degrees.ep.value_or(1)
                              : constraints.empty() ? ranks
                                                    : 1;
      const std::vector<Zero> zeros = zeros_for(named, ranks, timing);
      for (int count : micro_batch_counts(sharing)) {
        base.degrees.num_micro_batches = base.pipeline.micro_batches = count;
        for (ShardingCandidate& sharded : shardings_of(estimator, named, count, constraints)) {
          if (!named.degrees.dp && constraints.empty() && !thorough_ && is_batch_parallel(sharded))
            continue;
          base.shardings = std::make_shared<const ShardingCandidate>(std::move(sharded));
          base.follows_marks = !constraints.empty() && !named.degrees.dp;
          add_partials(estimator, base, zeros);
        }
      }
    }
  }

  bool is_batch_parallel(const ShardingCandidate& sharded) const {
    for (size_t p = 0; p < graph_.parts.size(); ++p) {
      if (graph_.parts[p].is_heavy() && sharded.shardings[p][0] != graph_.parts[p].batch)
        return false;
    }
    return true;
  }

  // The shardings that degrees stand for do not depend on dp's size or on the micro-batches, so
  // they are chosen once for each set of inner axes.
  std::vector<ShardingCandidate> shardings_of(const Estimator& estimator, const NamedMesh& named,
                                              int count, const Constraints& constraints) {
    const Degrees& degrees = named.degrees;
    if (thorough_ && !degrees.dp) {
      std::vector<ShardingCandidate> all =
          all_shardings(estimator, named.mesh, count, constraints, kMostListedShardings);
      if (!all.empty()) return all;
    }
    if (!degrees.dp)
      return {choose_shardings(estimator, named.mesh, count, constraints, found_.exact)};
    if (!constraints.empty()) chosen_.clear();  // A mark's axes depend on the stage's ranks.
    const auto [entry, is_new] =
        chosen_.try_emplace({degrees.dp > 1, degrees.tp, degrees.cp, degrees.ep, degrees.sp});
    if (is_new) entry->second = shard_by_roles(graph_, named.mesh, constraints).shardings;
    return {{named.mesh, count, entry->second}};
  }

  // Whether a candidate is far slower than one that surely fits, or far too large. The leanest is
  // retained while nothing fits, as the nearest miss.
  bool is_hopeless(double seconds, double bytes) const {
    if (seconds > slack_ * sure_seconds_) return true;
    const bool may_be_nearest = sure_seconds_ == HUGE_VAL && bytes <= least_bytes_;
    return limit_ > 0 && bytes > slack_ * limit_ && !may_be_nearest;
  }

  void add_partials(const Estimator& estimator, Candidate candidate,
                    const std::vector<Zero>& zeros) {
    const Pipeline& pipeline = candidate.pipeline;
    Costs estimated(estimator, *candidate.shardings, pipeline.pipeline_ranks > 1);
    const bool is_coarse = pipeline.pipeline_ranks * virtual_stages_[pipeline.pipeline_ranks][0] <=
                               std::ssize(graph_.coarse.units) ||
                           graph_.marked_stages > 0;
    candidate.division = is_coarse ? &graph_.coarse : &graph_.fine;
    const auto levels = options_.optimizer
                            ? std::vector{Recompute::kNone, Recompute::kSelective, Recompute::kFull}
                            : std::vector{Recompute::kNone};
    for (Zero zero : zeros) {
      // With one micro-batch, ZeRO 2 sends what ZeRO 1 does, and holds less.
      if (zero.level == 1 && pipeline.micro_batches == 1 && !fixed_.zero) continue;
      for (Recompute recompute : one_or(fixed_.recompute, levels)) {
        std::vector<UnitCost> costs = estimated.unit_costs(*candidate.division, zero, recompute);
        const auto [seconds, bytes] = lower_bounds(*candidate.division, costs,
                                                   pipeline.pipeline_ranks, pipeline.micro_batches);
        candidate.degrees.zero = zero.level;
        candidate.degrees.zero_group = zero.group;
        candidate.degrees.recompute = recompute;
        partials_.push_back({candidate, std::move(costs), seconds, bytes});
        if (limit_ == 0) break;  // Recomputing more only costs time.
      }
    }
  }

  void add_pipelines(PartialCandidate& partial) {
    Candidate& candidate = partial.candidate;
    Pipeline& pipeline = candidate.pipeline;
    const int ranks = options_.devices / pipeline.pipeline_ranks;
    for (int virtual_stages : virtual_stages_[pipeline.pipeline_ranks]) {
      candidate.degrees.virtual_stages = pipeline.virtual_stages = virtual_stages;
      for (PipelineSchedule schedule : schedules_for(pipeline)) {
        ++found_.considered;
        if (is_hopeless(partial.least_seconds, partial.least_bytes)) continue;
        candidate.degrees.pipeline_schedule = pipeline.schedule = schedule;
        const Timing timing(cluster_, options_.devices, ranks);
        candidate.estimate = estimate(*candidate.division, partial.costs, pipeline, timing, ranks,
                                      limit_, graph_.marked_starts);
        add(candidate);
      }
    }
  }

  std::vector<PipelineSchedule> schedules_for(const Pipeline& pipeline) const {
    std::vector schedules = {pipeline.virtual_stages > 1 ? PipelineSchedule::kInterleaved
                                                         : PipelineSchedule::kOneFOneB};
    if (fixed_.pipeline_schedule) return {*fixed_.pipeline_schedule};
    if (options_.optimizer && pipeline.pipeline_ranks > 1 && pipeline.micro_batches > 1)
      schedules.push_back(PipelineSchedule::kZeroBubble);
    return schedules;
  }

  void add(const Candidate& candidate) {
    const double seconds = candidate.estimate.time.total();
    if (is_hopeless(seconds, candidate.estimate.bytes)) return;
    if (limit_ == 0 || candidate.estimate.bytes <= limit_ * kSurelyFits)
      sure_seconds_ = std::min(sure_seconds_, seconds);
    least_bytes_ = std::min(least_bytes_, candidate.estimate.bytes);
    found_.list.push_back(candidate);
    if (candidate.follows_marks) found_.list.emplace_back(candidate).follows_marks = false;
  }

  using Degree = std::optional<int>;

  const SearchGraph& graph_;
  const PlanOptions& options_;
  const Degrees& fixed_;
  const Cluster& cluster_;
  double limit_;
  bool thorough_;
  double slack_;
  std::vector<PartialCandidate> partials_;
  std::map<int, std::vector<int>> virtual_stages_;  // For each number of pipeline ranks.
  Candidates found_;
  int families_ = 0;
  double sure_seconds_ = HUGE_VAL;
  double least_bytes_ = HUGE_VAL;
  std::map<std::tuple<bool, Degree, Degree, Degree, std::optional<bool>>,
           std::vector<AxisShardings>>
      chosen_;
};

}  // namespace

Candidates list_candidates(const SearchGraph& graph, const PlanOptions& options,
                           const Degrees& fixed, const Cluster& cluster, int64_t limit,
                           bool thorough) {
  return CandidateLister(graph, options, fixed, cluster, limit, thorough).run();
}

}  // namespace shardwright::internal
