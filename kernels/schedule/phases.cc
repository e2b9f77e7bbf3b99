#include "kernels/schedule/phases.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "kernels/schedule/templates.h"

namespace shardwright::internal::codegen {
namespace {

constexpr size_t kMostPieces = 8;
constexpr int64_t kLeastElementsToSplit = 1 << 14;
constexpr int64_t kLeastRunInPiece = 64;

// The ranges into which to split `index`, so that the selects and clamps of a concatenation are
// decided in each. Empty if that is not possible, or would leave only short runs of memory.
std::vector<Range> pieces_along(const AccessAnalysis& analysis, int index) {
  for (int k = 0; k < analysis.body().stores.size(); ++k) {
    if (!has(analysis.stored(k), index)) return {};
  }
  for (const int term : analysis.reductions()) {
    if (has(analysis.folded(term), index)) return {};
  }
  std::vector<int64_t> ends = analysis.breakpoints(index);
  ends.push_back(analysis.body().extents[index]);
  if (ends.size() == 1 || ends.size() > kMostPieces) return {};
  std::vector<Range> pieces;
  int64_t longest = 0;
  for (const int64_t end : ends) {
    pieces.push_back({pieces.empty() ? 0 : pieces.back().end, end});
    longest = std::max(longest, pieces.back().size());
  }
  const bool is_innermost = analysis.ordered(analysis.domain()).back() == index;
  const int64_t run = longest * analysis.store_stride(index);
  if (run < (is_innermost ? kLeastRunInPiece / 8 : kLeastRunInPiece)) return {};
  return pieces;
}

std::vector<FlatBody> split_into_pieces(const FlatBody& body) {
  const AccessAnalysis analysis(body);
  if (body.count(analysis.domain()) < kLeastElementsToSplit) return {body};
  for (const int index : analysis.ordered(analysis.domain())) {
    std::vector<FlatBody> bodies;
    for (const Range piece : pieces_along(analysis, index)) {
      bodies.push_back(restrict_index(body, index, piece));
    }
    if (!bodies.empty()) return bodies;
  }
  return {body};
}

// A body for each set of indices that stores range over. Those with fewer come first, since an
// elementwise store may overwrite what they read.
std::vector<FlatBody> separate_stores(const AccessAnalysis& analysis) {
  std::map<std::pair<int, Bits>, std::vector<int>> groups;
  for (int k = 0; k < analysis.body().stores.size(); ++k) {
    groups[{std::popcount(analysis.stored(k)), analysis.stored(k)}].push_back(k);
  }
  std::vector<FlatBody> bodies;
  for (const auto& group : groups) bodies.push_back(select_stores(analysis.body(), group.second));
  return bodies;
}

// The term for each part of a reduction's tuple, or -1 for one that the body lacks.
std::vector<int> tuple_of(const FlatBody& body, int reduction) {
  std::vector<int> parts(body.terms[reduction].args.size(), -1);
  for (int t = 0; t < body.terms.size(); ++t) {
    if (t == reduction || are_siblings(body.terms[t], body.terms[reduction]))
      parts[body.terms[t].component] = t;
  }
  return parts;
}

// A block's partial result is a whole tuple, even where only a part of the total is used.
void complete_tuples(FlatBody& body) {
  for (int t = 0; t < body.terms.size(); ++t) {
    if (body.terms[t].reducer == nullptr) continue;
    const std::vector<int> parts = tuple_of(body, t);
    for (size_t part = 0; part < parts.size(); ++part) {
      if (parts[part] < 0) body.append(sibling_of(body.terms[t], part));
    }
  }
}

// What can and cannot be done while blocks compute partial results.
struct IndexDivision {
  std::vector<int> partial_reductions;
  std::vector<int> early_stores;
  std::vector<int> late_stores;
};

// `shared` are the indices whose reductions the blocks share.
IndexDivision divide_work(const AccessAnalysis& analysis, Bits shared) {
  const FlatBody& body = analysis.body();
  IndexDivision division;
  std::vector<bool> is_late(body.terms.size());
  bool reduces_again = false;
  for (int t = 0; t < body.terms.size(); ++t) {
    for (const int arg : body.terms[t].args) is_late[t] = is_late[t] || is_late[arg];
    if (body.terms[t].code != Code::kReduce) continue;
    if (is_late[t]) {
      reduces_again = true;
    } else if ((analysis.folded(t) & shared) != 0) {
      division.partial_reductions.push_back(t);
      is_late[t] = true;
    }
  }
  // An early store may be in place, so it waits if late work could still read those elements.
  std::set<Bits> late_indices;
  for (int k = 0; k < body.stores.size(); ++k) {
    if (is_late[body.stores[k].value]) late_indices.insert(analysis.stored(k));
  }
  for (int k = 0; k < body.stores.size(); ++k) {
    const bool waits = reduces_again || late_indices.contains(analysis.stored(k));
    (waits ? division.late_stores : division.early_stores).push_back(k);
  }
  return division;
}

class Scheduler {
 public:
  Scheduler(const Call& call, DeviceKind device, PackSize pack)
      : device_(device), pack_(pack), result_{memories_of(call)} {
    push(split_into_pieces(flatten(call)), true);
  }

  ScheduledCall run() {
    while (!pending_.empty()) {
      Work work = std::move(pending_.back());
      pending_.pop_back();
      complete_tuples(work.body);
      schedule(work);
    }
    return std::move(result_);
  }

 private:
  struct Work {
    FlatBody body;
    bool may_split = true;
  };

  // Where a reduction's results lie in the workspace: row-major over `indices`.
  struct Region {
    int memory = 0;
    std::vector<int> indices;
    int64_t results = 1;
  };

  // These come next, in this order.
  void push(const std::vector<FlatBody>& bodies, bool may_split) {
    for (auto body = bodies.rbegin(); body != bodies.rend(); ++body) {
      pending_.push_back({*body, may_split});
    }
  }

  void schedule(const Work& work) {
    const AccessAnalysis analysis(work.body);
    const std::optional<Pattern> pattern = find_pattern(analysis, device_, work.may_split);
    if (!pattern) return push(separate_stores(analysis), work.may_split);
    KernelPhase phase{describe(analysis, *pattern), work.body,
                      device_ == DeviceKind::kCpu ? schedule_for_cpu(analysis, *pattern)
                                                  : schedule_for_cuda(analysis, *pattern, pack_)};
    if (const std::optional<int> loop = phase.schedule.partial_loop()) {
      const Bits shared = pattern->kind == Template::kSplitRow ? pattern->columns : pattern->rows;
      const IndexDivision division = divide_work(analysis, shared);
      const int64_t parts = phase.schedule.extent(*loop);
      const std::map<int, Region> regions = store_partials(analysis, division, parts, phase);
      finish_partials(analysis, division, parts, regions);
    }
    result_.phases.push_back(std::move(phase));
  }

  int reserve(DType dtype, int64_t size) {
    result_.memories.push_back(
        {Space::kWorkspace, dtype, size, result_.workspace_bytes, kWidestAccess});
    result_.workspace_bytes +=
        divide_up(size * size_of(dtype), kBufferAlignment) * kBufferAlignment;
    return static_cast<int>(result_.memories.size()) - 1;
  }

  // Leaves the phase its early stores, and adds those of the partials. Terms keep their numbers.
  std::map<int, Region> store_partials(const AccessAnalysis& analysis,
                                       const IndexDivision& division, int64_t parts,
                                       KernelPhase& phase) {
    FlatBody& body = phase.body;
    body.stores.clear();
    body.targets.clear();
    for (const int k : division.early_stores) {
      body.add_store(analysis.body().targets[k], analysis.body().stores[k]);
    }
    std::map<int, Region> regions;
    for (const int term : division.partial_reductions) {
      const Bits unreduced =
          analysis.free(term) == 0 ? 0 : analysis.domain() & ~analysis.folded(term);
      const int64_t results = body.count(unreduced);
      const Region& region = regions[term] = {reserve(body.terms[term].type, parts * results),
                                              analysis.ordered(unreduced), results};
      body.add_store(region.memory, {{body.append_offset(region.indices)}, term});
      ++phase.partial_stores;
    }
    return regions;
  }

  // Queues the sums of the partials, and the late stores.
  void finish_partials(const AccessAnalysis& analysis, const IndexDivision& division, int64_t parts,
                       const std::map<int, Region>& regions) {
    FlatBody late = analysis.body();
    const int part = std::countr_one(analysis.domain());
    late.extents.resize(std::max<size_t>(late.extents.size(), part + 1));
    late.extents[part] = parts;
    const auto append_total = [&](FlatBody& body, int number) {
      const Region& region = regions.at(number);
      Term total = analysis.body().terms[number];
      std::vector<int> order = region.indices;
      order.insert(order.begin(), part);
      const int offset = body.append_offset(order);
      total.args.clear();
      for (const int each : tuple_of(analysis.body(), number)) {
        total.args.push_back(body.append(
            {Code::kLoad, analysis.body().terms[each].type, {offset}, regions.at(each).memory}));
      }
      total.integer = static_cast<int64_t>(bit(part));
      return body.append(total);
    };
    const auto late_stores_with = [&](const std::function<int(FlatBody&, int)>& total) {
      const FlatBody all = transform(late, [&](FlatBody& body, int number, const Term& term) {
        return regions.contains(number) ? total(body, number) : body.append(term);
      });
      return select_stores(all, division.late_stores);
    };

    // One phase will do if it only finishes each total and stores it.
    const FlatBody direct = late_stores_with(append_total);
    if (only_stores_totals(AccessAnalysis(direct), part, regions)) return push({direct}, false);

    FlatBody totals{{late.extents}};
    std::map<int, int> memories;
    for (const auto& [number, region] : regions) {
      memories[number] = reserve(analysis.body().terms[number].type, region.results);
      totals.add_store(memories[number],
                       {{totals.append_offset(region.indices)}, append_total(totals, number)});
    }
    push({late_stores_with([&](FlatBody& body, int number) {
           const int offset = body.append_offset(regions.at(number).indices);
           return body.append({Code::kLoad, late.terms[number].type, {offset}, memories[number]});
         })},
         true);
    push({simplify(totals)}, false);
  }

  static bool only_stores_totals(const AccessAnalysis& analysis, int part,
                                 const std::map<int, Region>& regions) {
    Bits allowed = bit(part);
    for (const auto& [number, region] : regions) {
      for (const int index : region.indices) allowed |= bit(index);
    }
    return within(analysis.domain(), allowed) &&
           std::all_of(analysis.reductions().begin(), analysis.reductions().end(),
                       [&](int term) { return analysis.folded(term) == bit(part); });
  }

  DeviceKind device_;
  PackSize pack_;
  ScheduledCall result_;
  std::vector<Work> pending_;  // The next is last.
};

}  // namespace

ScheduledCall schedule_call(const Call& call, DeviceKind device, PackSize pack) {
  return Scheduler(call, device, pack).run();
}

std::vector<Nest> lower_call(const Call& call, DeviceKind device, PackSize pack) {
  if (call.nests) return *call.nests;
  const ScheduledCall scheduled = schedule_call(call, device, pack);
  std::vector<Nest> nests;
  for (const KernelPhase& phase : scheduled.phases) {
    nests.push_back(lower(phase, scheduled.memories, device));
  }
  return nests;
}

}  // namespace shardwright::internal::codegen
