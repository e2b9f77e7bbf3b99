#include "kernels/te/statements.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "core/base/promotion.h"
#include "kernels/schedule/fold.h"

namespace shardwright::internal::te {
namespace {

using codegen::Space;
using Kind = StageStatement::Kind;
using Loops = std::span<const int>;

// A larger tile of results is accumulated where it is stored.
constexpr int64_t kMostAccumulators = 4096;
constexpr int64_t kMostUnrolled = 4096;
constexpr int64_t kMostPrivateBytes = 256 << 10;
constexpr int64_t kMostSharedBytes = 48 << 10;
constexpr int64_t kMostThreads = 1024;

void append(Statements& to, Statements more) { std::ranges::move(more, std::back_inserter(to)); }

// A barrier must be met by every thread, so a stage's guards wait until it has no more to pass.
class LaunchWriter {
 public:
  LaunchWriter(Placement& placement, const PlacedStage& root, DeviceKind device)
      : placement_(placement),
        pool_(placement.pool),
        root_(root),
        is_cuda_(device == DeviceKind::kCuda) {
    int64_t threads = 1;
    for (const int number : root.loops) {
      if (loop(number).annotation.kind != LoopKind::kThread) continue;
      threads_[loop(number).annotation.thread_axis] = number;
      threads *= loop(number).extent;
    }
    if (threads > kMostThreads)
      root.stage->refuse(
          "bind", fmt::format("a block has at most {} threads, not {}", kMostThreads, threads));
  }

  StageLaunch run() {
    const bool hosts = std::ranges::count(placement_.stages, &root_, &PlacedStage::host) > 0;
    if (hosts &&
        std::ranges::any_of(root_.loops, [&](int number) { return loop(number).extent == 0; }))
      root_.stage->refuse("lower", "it has no steps, and so cannot be scheduled");
    is_scheduled_ = hosts || !root_.stage->is_plain();
    return {&root_, is_scheduled_, stage(root_)};
  }

 private:
  using Inside = std::function<Statements(std::vector<int> guards)>;

  const Loop& loop(int number) const { return placement_.loops[number]; }
  bool is_spread(int number) const {
    const LoopKind kind = loop(number).annotation.kind;
    return kind == LoopKind::kBlock || (kind == LoopKind::kThread && is_cuda_);
  }
  bool hosts_at(int number) const {
    return std::ranges::count(placement_.stages, number, &PlacedStage::host_loop) > 0;
  }

  void check(const PlacedStage& placed) const {
    const StageState& stage = *placed.stage;
    int64_t copies = 1;
    for (const int number : placed.outer)
      copies *= loop(number).annotation.kind == LoopKind::kUnrolled ? loop(number).extent : 1;
    for (const int number : placed.loops) {
      const auto& [name, extent, annotation, reduces, step] = loop(number);
      if (annotation.kind == LoopKind::kUnrolled && (copies *= extent) > kMostUnrolled)
        stage.refuse("unroll",
                     fmt::format("\"{}\" would make {} copies of the body, past the limit of {}",
                                 name, copies, kMostUnrolled));
      if (annotation.kind == LoopKind::kVector &&
          (number != placed.loops.back() || hosts_at(number)))
        stage.refuse(
            "vectorize",
            fmt::format("\"{}\" must be the innermost loop, with nothing computed at it", name));
      if (placed.host == nullptr) continue;
      if (annotation.kind == LoopKind::kBlock)
        stage.refuse(
            "compute_at",
            fmt::format(
                "\"{}\" is parallel or bound to blocks, which only a stage at the root can be",
                name));
      if (annotation.kind != LoopKind::kThread) continue;
      const auto same = threads_.find(annotation.thread_axis);
      if (same == threads_.end() || loop(same->second).extent != extent || (!placed.is_shared)) {
        stage.refuse(
            "bind", !placed.is_shared
                        ? "threads can share its reduction only if its scope is shared"
                        : fmt::format(R"("{}" has {} steps, so "{}" must bind as many to {})", name,
                                      extent, root_.stage->op->name, annotation.thread_axis));
      }
    }
  }

  // Of the threads that would compute the same shared element, the first does.
  std::vector<int> guards_of(const PlacedStage& placed) {
    std::vector<int> guards = placed.guards;
    if (!placed.is_shared || !is_cuda_) return guards;
    for (const auto& [axis, number] : threads_) {
      const std::string& name = axis;
      if (loop(number).extent == 1 || std::ranges::any_of(placed.loops, [&](int own) {
            return loop(own).annotation.thread_axis == name;
          }))
        continue;
      guards.push_back(pool_.apply(Code::kEqual, {loop(number).step, pool_.integer(0)}));
    }
    return guards;
  }

  Statements guarded(const std::vector<int>& guards, Statements body) {
    if (guards.empty()) return body;
    int all = guards[0];
    for (size_t k = 1; k < guards.size(); ++k) all = pool_.apply(Code::kAnd, {all, guards[k]});
    return {{.kind = Kind::kIf, .number = all, .body = std::move(body)}};
  }

  bool varies(int term, Loops loops) const {
    const std::set<int> found = placement_.loops_in(term);
    return std::ranges::any_of(loops, [&](int number) { return found.contains(number); });
  }

  // Writes the first `count` of `loops`. With `hosts`, the stages that are computed at them too.
  Statements nest(Loops loops, size_t count, std::vector<int> guards, bool hosts,
                  const Inside& inside) {
    const auto waits = [&](int number) {
      return hosts && (hosts_at(number) || (loop(number).reduces && is_spread(number)));
    };
    std::vector<int> now;
    if (std::ranges::none_of(loops, waits)) {
      std::erase_if(
          guards, [&](int guard) { return !varies(guard, loops) && (now.push_back(guard), true); });
    }
    if (count == 0) return guarded(now, inside(guards));
    Statements body = hosts ? guests_at(loops[0]) : Statements();
    const bool shares = std::ranges::count(body, Kind::kBarrier, &StageStatement::kind) > 0;
    append(body, nest(loops.subspan(1), count - 1, guards, hosts, inside));
    // The next step writes the same shared memory.
    if (shares) body.push_back({Kind::kBarrier});
    return guarded(now, {{.kind = Kind::kLoop, .number = loops[0], .body = std::move(body)}});
  }

  StageStatement allocate(int number, const PlacedStage& owner) {
    const StageBuffer& buffer = placement_.buffers[number];
    const bool is_shared = buffer.space == Space::kShared && is_cuda_ && !threads_.empty();
    int64_t& used = is_shared ? shared_bytes_ : private_bytes_;
    const int64_t most = is_shared ? kMostSharedBytes : kMostPrivateBytes;
    used += element_count(buffer.shape) * size_of(buffer.dtype);
    if (used > most && is_scheduled_) {
      owner.stage->refuse(
          "lower",
          fmt::format("its buffer of {} brings the kernel's {} memory to {} bytes, past the limit "
                      "of {}. Compute it in a deeper loop, or at the root",
                      to_string(buffer.shape), is_shared ? "shared" : "local", used, most));
    }
    return {Kind::kAllocate, number};
  }

  Statements guests_at(int number) {
    Statements body;
    for (auto guest = placement_.stages.rbegin(); guest != placement_.stages.rend(); ++guest) {
      if (guest->host_loop != number) continue;
      for (const int buffer : guest->buffers) body.push_back(allocate(buffer, *guest));
      append(body, stage(*guest));
      if (guest->is_shared && is_cuda_ && !threads_.empty()) body.push_back({Kind::kBarrier});
    }
    return body;
  }

  std::vector<int> elements(const std::vector<int>& buffers, const std::vector<int>& at) {
    std::vector<int> loads;
    for (const int buffer : buffers)
      loads.push_back(pool_.add(
          {Code::kLoad, placement_.buffers[buffer].dtype, {at.begin(), at.end()}, buffer}));
    return loads;
  }

  Statements assign(std::vector<int> targets, std::vector<int> values) {
    for (size_t k = 0; k < values.size(); ++k)
      values[k] = pool_.add({Code::kCast, pool_[targets[k]].type, {values[k]}});
    return {{.targets = std::move(targets), .values = std::move(values)}};
  }

  Statements stage(const PlacedStage& placed) {
    check(placed);
    const Loops loops = placed.loops;
    const auto outer =
        std::ranges::find_if(loops, [&](int number) { return loop(number).reduces; }) -
        loops.begin();
    return nest(loops, outer, guards_of(placed), true, [&](const std::vector<int>& guards) {
      if (outer < std::ssize(loops)) return reduction(placed, loops.subspan(outer), guards);
      return assign(elements(placed.buffers, placed.element),
                    {placed.values.begin(), placed.values.end()});
    });
  }

  // One for each result, over the `unreduced` loops that a thread runs itself.
  std::vector<int> add_accumulators(const PlacedStage& placed, Loops unreduced, Statements& body) {
    StageBuffer tile{.space = Space::kPrivate};
    std::vector<int> at;
    for (const int number : unreduced) {
      if (is_spread(number)) continue;
      at.push_back(loop(number).step);
      tile.shape.push_back(loop(number).extent);
      tile.starts.push_back(pool_.integer(0));
    }
    tile.strides = dense_strides(tile.shape);
    std::vector<int> buffers;
    for (size_t k = 0; k < placed.values.size(); ++k) {
      tile.name = placement_.buffers[placed.buffers[k]].name + ".total";
      tile.dtype = pool_[placed.values[k]].type;
      buffers.push_back(static_cast<int>(placement_.buffers.size()));
      placement_.buffers.push_back(tile);
      body.push_back(allocate(buffers.back(), placed));
    }
    return elements(buffers, at);
  }

  // `loops` begin with a reduced one. The results start as identities, take each step, and are
  // stored.
  Statements reduction(const PlacedStage& placed, Loops loops, const std::vector<int>& guards) {
    const Operation& op = *placed.stage->op;
    std::vector<int> unreduced;
    std::vector<int> reduced;
    std::vector<int> folds;
    int64_t tile = 1;
    for (const int number : loops) {
      (loop(number).reduces ? reduced : unreduced).push_back(number);
      if (loop(number).reduces && is_spread(number) && loop(number).extent > 1)
        folds.push_back(number);
      if (!loop(number).reduces && !is_spread(number)) tile *= loop(number).extent;
    }
    std::vector<int> outer_guards = guards;
    std::erase_if(outer_guards, [&](int guard) { return varies(guard, reduced); });
    const std::vector<int> stored = elements(placed.buffers, placed.element);
    const bool in_place =
        tile > kMostAccumulators && folds.empty() && std::ranges::none_of(op.dtypes, is_half);

    Statements body;
    const std::vector<int> totals = in_place ? stored : add_accumulators(placed, unreduced, body);
    std::vector<int> identities;
    for (size_t k = 0; k < totals.size(); ++k)
      identities.push_back(pool_.add(identity_of(op.reduction(k, placed.values))));
    append(body, nest(unreduced, unreduced.size(), in_place ? outer_guards : std::vector<int>(),
                      false, [&](const auto&) { return assign(totals, identities); }));
    codegen::Partial next{totals, op.folding.combiner, op.folding.reducer};
    codegen::combine(pool_, next, {placed.values.begin(), placed.values.end()});
    append(body, nest(loops, loops.size(), guards, true,
                      [&](const auto&) { return assign(totals, next.values); }));
    if (in_place) return body;

    append(
        body,
        nest(unreduced, unreduced.size(), folds.empty() ? outer_guards : std::vector<int>(), false,
             [&](const auto&) {
               if (folds.empty()) return assign(stored, totals);
               Statements last;
               std::vector<int> firsts = outer_guards;
               for (const int number : folds) {
                 last.push_back({.kind = Kind::kFold,
                                 .number = number,
                                 .targets = totals,
                                 .folding = op.folding});
                 firsts.push_back(pool_.apply(Code::kEqual, {loop(number).step, pool_.integer(0)}));
               }
               append(last, guarded(firsts, assign(stored, totals)));
               return last;
             }));
    return body;
  }

  Placement& placement_;
  TermPool& pool_;
  const PlacedStage& root_;
  bool is_cuda_;
  bool is_scheduled_ = false;
  std::map<std::string, int> threads_;  // The root's loop for each thread axis.
  int64_t private_bytes_ = 0;
  int64_t shared_bytes_ = 0;
};

}  // namespace

std::vector<StageLaunch> make_launches(Placement& placement, DeviceKind device) {
  std::vector<StageLaunch> launches;
  for (auto stage = placement.stages.rbegin(); stage != placement.stages.rend(); ++stage) {
    if (stage->host == nullptr) launches.push_back(LaunchWriter(placement, *stage, device).run());
  }
  return launches;
}

}  // namespace shardwright::internal::te
