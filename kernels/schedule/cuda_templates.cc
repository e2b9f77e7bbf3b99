// The templates on a GPU. Adjacent threads take adjacent runs of up to 16 bytes.
#include <algorithm>
#include <numeric>

#include "kernels/schedule/templates.h"

namespace shardwright::internal::codegen {
namespace {

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kMostRowThreads = 512;  // Leaves each thread 128 registers.
// Rows of this length get twice the threads, so that fewer are under way and more of each stays in
// the cache.
constexpr int64_t kVeryLongRow = 1 << 16;
constexpr int64_t kMostLanes = 8;
constexpr int64_t kLeastRunWithTail = 256;
constexpr int64_t kMostGpuPartials = 1024;
constexpr int64_t kLeastRowsInPartial = 16;
constexpr int64_t kThreadsToFillDevice = 1 << 17;

int64_t whole_warps(int64_t threads) { return divide_up(threads, kWarpSize) * kWarpSize; }

// Finds the maximum in a reduction of the form sum(exp(x - max(x))), for an online softmax.
std::optional<int> shifting_maximum(const AccessAnalysis& analysis, int sum) {
  const std::vector<Term>& terms = analysis.body().terms;
  const Term& power = terms[terms[sum].args[0]];
  if (terms[sum].combiner != Combiner::kSum || power.code != Code::kExp) return std::nullopt;
  const Term& difference = terms[power.args[0]];
  if (difference.code != Code::kSub) return std::nullopt;
  const Term& maximum = terms[difference.args[1]];
  if (maximum.code != Code::kReduce || maximum.combiner != Combiner::kMax ||
      maximum.integer != terms[sum].integer || maximum.args[0] != difference.args[0]) {
    return std::nullopt;
  }
  return difference.args[1];
}

class CudaTemplates {
 public:
  CudaTemplates(const AccessAnalysis& analysis, const Pattern& pattern, PackSize pack)
      : analysis_(analysis),
        pattern_(pattern),
        pack_(pattern.kind == Template::kPointwise ? pack : PackSize::kUsual),
        columns_(analysis.body().count(pattern.columns)),
        schedule_(analysis.body().extents),
        rows_(schedule_.fuse(analysis.ordered(pattern.rows))) {}

  LoopSchedule run() {
    if (pattern_.kind == Template::kGeneric) {
      const LoopSchedule::Relation grid = spread(rows_, kBlockThreads);
      schedule_.reorder({grid.outer, grid.inner});
      return schedule_;
    }
    pack_columns();
    if (pattern_.kind == Template::kPointwise) {
      const LoopSchedule::Relation grid = spread(packs_, kBlockThreads);
      schedule_.reorder({grid.outer, grid.inner, lane_});
    } else if (pattern_.kind == Template::kRow || pattern_.kind == Template::kRowAndColumn) {
      row();
    } else if (pattern_.kind == Template::kSplitRow) {
      split_row();
    } else {
      column();
    }
    return schedule_;
  }

 private:
  // Makes the columns two loops: over packs, and over the lanes of a pack. A long run whose rows
  // are aligned may end in a short pack; otherwise packs divide it.
  void pack_columns() {
    std::vector<int> loops;
    const std::vector<std::vector<int>> runs = analysis_.runs(pattern_.columns);
    for (const std::vector<int>& run : runs) loops.push_back(schedule_.fuse(run));
    int64_t lanes = 1;
    if (loops.empty()) {
      loops.push_back(schedule_.fuse({}));
    } else if (const std::optional<int64_t> bytes =
                   analysis_.narrowest_element(runs.back().back())) {
      lanes = std::min(kWidestAccess / *bytes, kMostLanes);
      if (pack_ != PackSize::kUsual) lanes = pack_ == PackSize::kHalf ? lanes / 2 : lanes * 2;
      const int64_t extent = schedule_.extent(loops.back());
      if (extent < kLeastRunWithTail || !analysis_.starts_aligned(runs.back()))
        lanes = std::gcd(lanes, extent);
    }
    const LoopSchedule::Relation parts = schedule_.split(loops.back(), lanes);
    loops.back() = parts.outer;
    packs_ = schedule_.fuse(loops);
    lane_ = parts.inner;
    schedule_.vectorize(lane_);
  }

  void row() {
    const bool splits = pattern_.kind == Template::kRowAndColumn;
    // Column sums take registers too, so their threads hold fewer elements.
    const int64_t per_thread = splits ? 8 : columns_ <= 1024 ? 32 : 16;
    const int64_t most = !splits && columns_ > kVeryLongRow ? 2 * kMostRowThreads : kMostRowThreads;
    const int64_t threads = std::min(whole_warps(divide_up(columns_, per_thread)), most);
    const LoopSchedule::Relation rows =
        splits ? share_rows(kMostGpuPartials) : spread(rows_, threads == kWarpSize ? 4 : 1);
    const LoopSchedule::Relation columns = stride(packs_, threads);
    schedule_.reorder({rows.outer, rows.inner, columns.outer, columns.inner, lane_});
    if (columns_ <= kResidentRow) {
      schedule_.unroll(columns.outer);
      cache_between_passes(schedule_, analysis_, pattern_, columns.outer, true);
      return;
    }
    schedule_.store_backwards(columns.outer);
    for (const int sum : analysis_.reductions()) {
      const std::optional<int> maximum = shifting_maximum(analysis_, sum);
      if (maximum) schedule_.run_with_maximum(sum, *maximum);
    }
  }

  void split_row() {
    const int64_t steps = divide_up(schedule_.extent(packs_), kBlockThreads * kMostGpuPartials);
    const LoopSchedule::Relation parts =
        schedule_.split(packs_, kBlockThreads * std::max<int64_t>(steps, 4));
    const LoopSchedule::Relation columns = stride(parts.inner, kBlockThreads);
    schedule_.parallel(rows_);
    schedule_.parallel(parts.outer);
    schedule_.rfactor(parts.outer);
    schedule_.reorder({rows_, parts.outer, columns.outer, columns.inner, lane_});
  }

  void column() {
    const int64_t packs = schedule_.extent(packs_);
    const LoopSchedule::Relation grid = spread(packs_, kBlockThreads / 2);
    if (pattern_.kind == Template::kSplitColumn) {
      const LoopSchedule::Relation rows =
          share_rows(std::min(divide_up(kThreadsToFillDevice, packs), kMostGpuPartials));
      schedule_.reorder({rows.outer, grid.outer, grid.inner, rows.inner, lane_});
      return;
    }
    schedule_.reorder({grid.outer, grid.inner, rows_, lane_});
    for (const int term : analysis_.reductions()) schedule_.cache(term, rows_);
  }

  // One thread for each step of a loop, in blocks of up to `threads`.
  LoopSchedule::Relation spread(int loop, int64_t threads) {
    const LoopSchedule::Relation grid =
        schedule_.split(loop, std::min(threads, schedule_.extent(loop)));
    schedule_.parallel(grid.outer);
    schedule_.bind(grid.inner, LoopKind::kThread);
    return grid;
  }

  // `threads` threads that step through a loop together, and fold what they find.
  LoopSchedule::Relation stride(int loop, int64_t threads) {
    const LoopSchedule::Relation parts = schedule_.split(loop, threads);
    schedule_.bind(parts.inner, LoopKind::kThread);
    schedule_.rfactor(parts.inner);
    return parts;
  }

  // Up to `blocks` blocks, each of which steps through some rows and writes partial results.
  LoopSchedule::Relation share_rows(int64_t blocks) {
    const int64_t rows = schedule_.extent(rows_);
    const int64_t group = std::max(divide_up(rows, blocks), kLeastRowsInPartial);
    const LoopSchedule::Relation parts = schedule_.split(rows_, std::min(group, rows));
    schedule_.parallel(parts.outer);
    schedule_.rfactor(parts.outer);
    return parts;
  }

  const AccessAnalysis& analysis_;
  const Pattern& pattern_;
  PackSize pack_;
  int64_t columns_;
  LoopSchedule schedule_;
  int rows_;
  int packs_ = -1;
  int lane_ = -1;
};

}  // namespace

LoopSchedule schedule_for_cuda(const AccessAnalysis& analysis, const Pattern& pattern,
                               PackSize pack) {
  return CudaTemplates(analysis, pattern, pack).run();
}

}  // namespace shardwright::internal::codegen
