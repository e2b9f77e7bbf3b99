#include "parallel/search/candidates.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "parallel/pipeline/stages.h"
#include "parallel/search/meshes.h"

namespace shardwright::internal {
namespace {

constexpr size_t kMostMicroBatchCounts = 8;
constexpr int kMostSearchedRounds = 12;
constexpr size_t kMostListedCuts = 1500;
// How far behind in time or over in memory an estimate may be and still be kept.
constexpr double kSlack = 1.1;
constexpr double kThoroughSlack = 1.5;
constexpr double kSurelyFits = 0.9;

// A candidate with all but its pipeline's order and stages.
struct Outline {
  Candidate candidate;
  std::vector<UnitCost> costs;
  double least_seconds = 0;
  double least_bytes = 0;
};

template <typename Value>
std::vector<Value> one_or(std::optional<Value> fixed, std::vector<Value> all) {
  return fixed ? std::vector{*fixed} : all;
}

class Lister {
 public:
  Lister(const Sketch& sketch, const PlanOptions& options, const Degrees& fixed,
         const Cluster& cluster, int64_t limit, bool thorough)
      : sketch_(sketch),
        options_(options),
        fixed_(fixed),
        cluster_(cluster),
        limit_(static_cast<double>(limit)),
        thorough_(thorough),
        slack_(thorough ? kThoroughSlack : kSlack) {}

  Candidates run() {
    for (int blocks : divisors_of(options_.devices)) {
      if (fixed_.pp.value_or(blocks) != blocks || (rounds_[blocks] = rounds_for(blocks)).empty())
        continue;
      try {
        add_blocks(blocks, pins_of(sketch_, options_.devices / blocks));
      } catch (const DevicesDoNotFit&) {
        continue;  // Another number of blocks may suit the marks.
      }
    }
    // The likeliest go first, and so rule out most of the others.
    std::ranges::stable_sort(outlines_, {}, &Outline::least_seconds);
    for (Outline& outline : outlines_) add_pipelines(outline);
    std::erase_if(found_.list, [&](const Candidate& each) {
      return is_hopeless(each.estimate.time.total(), each.estimate.bytes);
    });
    std::ranges::stable_sort(found_.list, {},
                             [](const Candidate& each) { return each.estimate.time.total(); });
    return std::move(found_);
  }

 private:
  std::vector<int> rounds_for(int blocks) const {
    if (const int marked = sketch_.marked_stages; marked > 0) {
      return count_blocks(*sketch_.ir, options_).first == blocks ? std::vector{marked / blocks}
                                                                 : std::vector<int>();
    }
    const int64_t units = std::ssize(sketch_.fine.units);
    if (fixed_.virtual_stages) {
      const int rounds = *fixed_.virtual_stages;
      return int64_t{blocks} * rounds <= units && (blocks > 1 || rounds == 1) ? std::vector{rounds}
                                                                              : std::vector<int>();
    }
    std::vector<int> rounds;
    if (blocks <= units) rounds.push_back(1);
    const bool interleaves = blocks > 1 && options_.optimizer &&
                             fixed_.pipeline_schedule != PipelineSchedule::kGPipe &&
                             fixed_.pipeline_schedule != PipelineSchedule::kOneFOneB;
    for (int more = 2; interleaves && more <= kMostSearchedRounds &&
                       blocks * more <= std::ssize(sketch_.coarse.units);
         ++more)
      rounds.push_back(more);
    return rounds;
  }

  // Those that give each of `sharing` ranks whole samples, the most first.
  std::vector<int> micro_batch_counts(int64_t sharing) const {
    const int64_t each = (sketch_.batch + sharing - 1) / sharing;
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

  void add_blocks(int blocks, const Pins& pins) {
    const int ranks = options_.devices / blocks;
    const Timing timing(cluster_, options_.devices, ranks);
    const Estimator estimator(sketch_, options_, timing);

    for (const NamedMesh& named : list_meshes(sketch_, ranks, fixed_, pins, thorough_)) {
      Candidate base{.degrees = named.degrees, .pipeline = {blocks}, .family = families_++};
      base.degrees.pp = blocks;
      const int64_t sharing = named.degrees.dp
                                  ? int64_t{*named.degrees.dp} * named.degrees.ep.value_or(1)
                              : pins.empty() ? ranks
                                             : 1;
      const std::vector<Zero> zeros = zeros_for(named, ranks, timing);
      for (int count : micro_batch_counts(sharing)) {
        base.degrees.num_micro_batches = base.pipeline.micro_batches = count;
        for (Spreading& spreading : spreadings_of(estimator, named, count, pins)) {
          if (!named.degrees.dp && pins.empty() && !thorough_ && is_batch_parallel(spreading))
            continue;
          base.spreading = std::make_shared<const Spreading>(std::move(spreading));
          base.follows_marks = !pins.empty();
          add_outlines(estimator, base, zeros);
        }
      }
    }
  }

  bool is_batch_parallel(const Spreading& spreading) const {
    for (size_t p = 0; p < sketch_.parts.size(); ++p) {
      if (sketch_.parts[p].is_heavy() && spreading.cuts[p][0] != sketch_.parts[p].batch)
        return false;
    }
    return true;
  }

  // A large graph's cuts are chosen once for each set of inner axes.
  std::vector<Spreading> spreadings_of(const Estimator& estimator, const NamedMesh& named,
                                       int count, const Pins& pins) {
    const Degrees& degrees = named.degrees;
    if (thorough_ && !degrees.dp) {
      std::vector<Spreading> all = all_cuts(estimator, named.mesh, count, pins, kMostListedCuts);
      if (!all.empty()) return all;
    }
    if (thorough_ || !degrees.dp)
      return {choose_cuts(estimator, named.mesh, count, pins, found_.exact)};
    const auto [entry, is_new] =
        chosen_.try_emplace({degrees.dp > 1, degrees.tp, degrees.cp, degrees.ep, degrees.sp});
    if (is_new) entry->second = choose_cuts(estimator, named.mesh, count, pins, found_.exact).cuts;
    return {{named.mesh, count, entry->second}};
  }

  bool is_hopeless(double seconds, double bytes) const {
    if (seconds > slack_ * sure_seconds_) return true;
    const bool may_be_nearest = sure_seconds_ == HUGE_VAL && bytes <= least_bytes_;
    return limit_ > 0 && bytes > slack_ * limit_ && !may_be_nearest;
  }

  void add_outlines(const Estimator& estimator, Candidate candidate,
                    const std::vector<Zero>& zeros) {
    const Pipeline& pipeline = candidate.pipeline;
    Loads loads(estimator, *candidate.spreading, pipeline.blocks > 1);
    const bool is_coarse =
        pipeline.blocks * rounds_[pipeline.blocks][0] <= std::ssize(sketch_.coarse.units) ||
        sketch_.marked_stages > 0;
    candidate.division = is_coarse ? &sketch_.coarse : &sketch_.fine;
    const auto levels = options_.optimizer
                            ? std::vector{Recompute::kNone, Recompute::kSelective, Recompute::kFull}
                            : std::vector{Recompute::kNone};
    for (Zero zero : zeros) {
      // With no loop, level 2 sends what level 1 does, and holds less.
      if (zero.level == 1 && pipeline.micro_batches == 1 && !fixed_.zero) continue;
      for (Recompute recompute : one_or(fixed_.recompute, levels)) {
        std::vector<UnitCost> costs = loads.unit_costs(*candidate.division, zero, recompute);
        const auto [seconds, bytes] =
            lower_bounds(*candidate.division, costs, pipeline.blocks, pipeline.micro_batches);
        candidate.degrees.zero = zero.level;
        candidate.degrees.zero_group = zero.group;
        candidate.degrees.recompute = recompute;
        outlines_.push_back({candidate, std::move(costs), seconds, bytes});
        if (limit_ == 0) break;  // Recomputing more only costs time.
      }
    }
  }

  void add_pipelines(Outline& outline) {
    Candidate& candidate = outline.candidate;
    Pipeline& pipeline = candidate.pipeline;
    const int ranks = options_.devices / pipeline.blocks;
    for (int rounds : rounds_[pipeline.blocks]) {
      candidate.degrees.virtual_stages = pipeline.rounds = rounds;
      for (PipelineSchedule schedule : schedules_for(pipeline)) {
        ++found_.considered;
        if (is_hopeless(outline.least_seconds, outline.least_bytes)) continue;
        candidate.degrees.pipeline_schedule = pipeline.schedule = schedule;
        const Timing timing(cluster_, options_.devices, ranks);
        candidate.estimate = estimate(*candidate.division, outline.costs, pipeline, timing, ranks,
                                      limit_, sketch_.marked_starts);
        add(candidate);
      }
    }
  }

  std::vector<PipelineSchedule> schedules_for(const Pipeline& pipeline) const {
    std::vector schedules = {pipeline.rounds > 1 ? PipelineSchedule::kInterleaved
                                                 : PipelineSchedule::kOneFOneB};
    if (fixed_.pipeline_schedule) return {*fixed_.pipeline_schedule};
    if (options_.optimizer && pipeline.blocks > 1 && pipeline.micro_batches > 1)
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

  const Sketch& sketch_;
  const PlanOptions& options_;
  const Degrees& fixed_;
  const Cluster& cluster_;
  double limit_;
  bool thorough_;
  double slack_;
  std::vector<Outline> outlines_;
  std::map<int, std::vector<int>> rounds_;  // For each number of blocks.
  Candidates found_;
  int families_ = 0;
  double sure_seconds_ = HUGE_VAL;
  double least_bytes_ = HUGE_VAL;
  std::map<std::tuple<bool, Degree, Degree, Degree, std::optional<bool>>, std::vector<Cuttings>>
      chosen_;
};

}  // namespace

Candidates list_candidates(const Sketch& sketch, const PlanOptions& options, const Degrees& fixed,
                           const Cluster& cluster, int64_t limit, bool thorough) {
  return Lister(sketch, options, fixed, cluster, limit, thorough).run();
}

}  // namespace shardwright::internal
