#include "kernels/schedule/lower.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <map>

#include "core/base/error.h"
#include "kernels/schedule/fold.h"
#include "kernels/schedule/loops.h"

namespace shardwright::internal::codegen {
namespace {

// A term of the body that has been computed: a `value`, or a private array over some `loops`.
struct CachedTerm {
  int memory = -1;
  Bits loops = 0;
  int value = -1;
};

struct LoopPlace : OpenLoops {
  std::map<int, CachedTerm> cached;
};

// The private memory of a running sum.
struct Running {
  int maximum = -1;
  int earlier_maximum = -1;  // Before the present pack.
  CachedTerm pack;
};

// Something to do once for each step of `loops`.
struct Goal {
  enum class Kind : uint8_t {
    kStore,
    kAccumulate,
    kCache,  // For later passes.
    kHold,   // For a running sum, until the end of the pack.
  };

  Kind kind = Kind::kStore;
  int number = 0;  // Of the store, or else of the term.
  Bits loops = 0;
  TermList needs;
  CachedTerm array;
  std::optional<Running> running;
  std::vector<int> parts;  // An accumulator's memory for each part of its tuple.
};

using Goals = std::vector<Goal>;

void require(bool holds, const char* rule) {
  if (!holds) throw ValueError(fmt::format("The schedule does not fit its body: {}.", rule));
}

// At each depth of the nest: first the reductions whose free indices are known, then the other
// terms that are, then the inner loops, and last the goals that need no more loops. So no load
// follows a store of the same iteration, which lets an output overwrite an input.
class Lowering {
 public:
  Lowering(const KernelPhase& phase, std::vector<Memory> memories, DeviceKind device)
      : phase_(phase),
        body_(phase.body),
        free_(free_indices(body_)),
        writer_(std::move(memories), device == DeviceKind::kCuda),
        pool_(writer_.pool()),
        loops_(phase.schedule, writer_),
        blocks_(loops_.of_kind(LoopKind::kBlock)),
        threads_(loops_.of_kind(LoopKind::kThread)) {
    require((blocks_ & (blocks_ + 1)) == 0, "block loops must come first");
    require(threads_ == 0 || device == DeviceKind::kCuda, "the CPU has no thread loops");
  }

  Nest run() {
    enter_blocks(loops_.outside());
    Nest nest = writer_.finish();
    nest.pattern = phase_.pattern;
    nest.blocks = loops_.steps(blocks_);
    nest.threads = loops_.steps(threads_);
    return nest;
  }

 private:
  Bits loops_of(int term) const { return loops_.of_indices(free_[term]); }
  Bits folded_loops(int term) const { return loops_.of_indices(body_.terms[term].integer); }
  bool is_partial_store(int store) const {
    return store + phase_.partial_stores >= body_.stores.size();
  }

  // The loops of these indices, none of which may also decide another index.
  Bits own_loops(Bits indices) const {
    const Bits others = (bit(static_cast<int>(body_.extents.size())) - 1) & ~indices;
    require((loops_.of_indices(indices) & loops_.of_indices(others)) == 0,
            "a store or reduction has only part of a fused loop");
    return loops_.of_indices(indices);
  }

  // The loops of a term that its cache spans.
  Bits cached_loops(int term) const {
    const auto cache = phase_.schedule.caches().find(term);
    if (cache == phase_.schedule.caches().end()) return 0;
    return loops_of(term) & ~(bit(phase_.schedule.position(cache->second)) - 1);
  }

  void enter_blocks(const OpenLoops& outer) {
    if (outer.open == blocks_) return lower_block({outer});
    loops_.run(std::countr_one(outer.open), outer,
               [&](const OpenLoops& inner) { enter_blocks(inner); });
  }

  // Block partials are accumulated in the loops of the other stores, so inputs are read once.
  void lower_block(LoopPlace place) {
    Goals stores;
    Goals partial_stores;
    Goals accumulators;
    for (int k = 0; k < body_.stores.size(); ++k) {
      const Store& store = body_.stores[k];
      const Bits loops = own_loops(free_[store.at[0]] | free_[store.value]);
      (is_partial_store(k) ? partial_stores : stores)
          .push_back({Goal::Kind::kStore, k, loops, {store.at[0], store.value}});
      if (is_partial_store(k)) accumulate(store.value, loops & ~blocks_, accumulators);
    }
    stores.insert(stores.end(), accumulators.begin(), accumulators.end());
    reach(stores, place);
    finish(accumulators, place);
    reach(partial_stores, place);
  }

  void reach(const Goals& goals, LoopPlace place) {
    while (reduce_next(goals, place)) {
    }
    const std::vector<int> values = translate(goals, place);
    for (const int value : values) {
      if (value >= 0) writer_.define(value);
    }
    Goals here;
    std::map<int, Goals> deeper;
    for (const Goal& goal : goals) {
      const Bits closed = goal.loops & ~place.open;
      (closed == 0 ? here : deeper[std::countr_zero(closed)]).push_back(goal);
    }
    for (const auto& group : deeper) {
      const bool only_stores =
          std::all_of(group.second.begin(), group.second.end(),
                      [](const Goal& goal) { return goal.kind == Goal::Kind::kStore; });
      const auto inside = [&](const OpenLoops& inner) {
        reach(group.second, {inner, place.cached});
      };
      loops_.run(group.first, place, inside, only_stores);
    }
    for (const Goal& goal : here) perform(goal, values, place);
  }

  // The terms that must still be computed for these goals.
  std::vector<bool> needed(const Goals& goals, const LoopPlace& place,
                           bool inside_reductions) const {
    std::vector<bool> marks(body_.terms.size());
    for (const Goal& goal : goals) {
      for (const int term : goal.needs) marks[term] = true;
    }
    for (int t = static_cast<int>(marks.size()) - 1; t >= 0; --t) {
      if (!marks[t] || place.cached.contains(t)) continue;
      if (body_.terms[t].code == Code::kReduce && !inside_reductions) continue;
      for (const int arg : body_.terms[t].args) marks[arg] = true;
    }
    return marks;
  }

  // The nest's term for each term that the goals need and that is known here, else -1.
  std::vector<int> translate(const Goals& goals, const LoopPlace& place) {
    const std::vector<bool> marks = needed(goals, place, false);
    const std::vector<int> indices = loops_.axis_values(place);
    std::vector<int> values(marks.size(), -1);
    for (int t = 0; t < marks.size(); ++t) {
      if (!marks[t] || !within(loops_of(t), place.open)) continue;
      Term term = body_.terms[t];
      for (int& arg : term.args) arg = values[arg];
      if (const auto found = place.cached.find(t); found != place.cached.end()) {
        const CachedTerm& cached = found->second;
        // A block's partials may span more loops than their value varies with.
        if (!within(cached.loops, place.open)) continue;
        values[t] = cached.value >= 0
                        ? cached.value
                        : writer_.load(cached.memory, loops_.offset(cached.loops, place));
      } else {
        values[t] = term.code == Code::kIndex ? indices[term.integer] : pool_.add(term);
      }
    }
    return values;
  }

  bool can_cache(int term, const LoopPlace& place) const {
    return !place.cached.contains(term) && within(loops_of(term), place.open | cached_loops(term));
  }

  // The reductions that can be computed here in one pass, and that wait for no other.
  std::vector<int> ready_reductions(const Goals& goals, const LoopPlace& place) const {
    const std::vector<bool> marks = needed(goals, place, true);
    std::vector<bool> waits(marks.size());
    std::vector<int> ready;
    for (int t = 0; t < marks.size(); ++t) {
      if (!marks[t] || place.cached.contains(t)) continue;
      for (const int arg : body_.terms[t].args) waits[t] = waits[t] || waits[arg];
      if (body_.terms[t].code != Code::kReduce || !can_cache(t, place)) continue;
      if (!waits[t]) ready.push_back(t);
      waits[t] = true;
    }
    std::vector<int> together;
    for (const int t : ready) {
      if (folded_loops(t) == folded_loops(ready.front())) together.push_back(t);
    }
    return together;
  }

  // Makes one pass over the folded loops of the ready reductions. False if there are none.
  bool reduce_next(const Goals& goals, LoopPlace& place) {
    const std::vector<int> ready = ready_reductions(goals, place);
    if (ready.empty()) return false;
    const Bits folded = folded_loops(ready.front());
    require((folded & blocks_) == 0, "a reduction over a block loop must be factored");
    require((folded & place.open & threads_) == 0, "a reduction lies in its own thread loop");

    Goals pass;
    for (const int term : ready) accumulate(term, loops_of(term) & ~place.open, pass);
    add_running_sums(goals, place, pass);
    Goals accumulators = pass;
    std::erase_if(accumulators, [](const Goal& goal) { return goal.kind == Goal::Kind::kHold; });
    const std::vector<bool> marks = needed(pass, place, false);
    for (const auto& [term, loop] : phase_.schedule.caches()) {
      if (!marks[term] || body_.terms[term].code == Code::kReduce) continue;
      if (!can_cache(term, place) || (cached_loops(term) & place.open) != 0) continue;
      const CachedTerm array = make_array(term, cached_loops(term));
      pass.push_back({Goal::Kind::kCache, term, loops_of(term), {term}, array});
    }

    // Inside the pass its indices are bound anew, which hides whatever varied with the old ones.
    LoopPlace inside = place;
    inside.open &= ~folded;
    std::erase_if(inside.cached, [&](const auto& entry) {
      return (loops_of(entry.first) & folded & place.open & ~entry.second.loops) != 0;
    });
    reach(pass, inside);
    for (const Goal& goal : pass) {
      if (goal.kind == Goal::Kind::kCache) place.cached[goal.number] = goal.array;
    }
    finish(accumulators, place);
    return true;
  }

  void add_running_sums(const Goals& goals, const LoopPlace& place, Goals& pass) {
    const std::vector<bool> marks = needed(goals, place, true);
    for (const auto& running : phase_.schedule.running_sums()) {
      const auto maximum = std::find_if(pass.begin(), pass.end(), [&](const Goal& goal) {
        return goal.number == running.second;
      });
      if (maximum == pass.end() || !marks[running.first]) continue;
      require(maximum->array.loops == 0, "a running maximum must be one value for each thread");
      const int element = maximum->needs[0];
      const DType type = body_.terms[element].type;
      const Bits lanes = loops_.of_kind(LoopKind::kVector) & folded_loops(running.first);
      const Running memories{maximum->array.memory, writer_.add_memory(Space::kPrivate, type, 1),
                             make_array(element, lanes)};
      writer_.write(memories.earlier_maximum, pool_.integer(0),
                    pool_.add(identity_of(body_.terms[running.second])));
      Goal sum = start(running.first, 0);
      require(sum.array.loops == 0, "a running sum must be one value for each thread");
      pass.push_back({Goal::Kind::kHold, element, sum.loops, {element}, memories.pack});
      sum.loops &= ~lanes;
      sum.needs = {};
      sum.running = memories;
      pass.push_back(sum);
    }
  }

  // Once the maximum includes a pack: rescales the sum so far, and adds the pack's elements.
  void add_pack(int sum, const Running& running, const OpenLoops& place) {
    const int zero = pool_.integer(0);
    const int maximum = writer_.read(running.maximum, zero);
    const int shift = running_shift(pool_, maximum);
    writer_.write(sum, zero,
                  rescale_running_sum(pool_, writer_.read(sum, zero),
                                      writer_.read(running.earlier_maximum, zero), shift));
    writer_.write(running.earlier_maximum, zero, maximum);
    writer_.define(shift);
    const std::function<void(const OpenLoops&)> add = [&](const OpenLoops& at) {
      if (const Bits closed = running.pack.loops & ~at.open)
        return loops_.run(std::countr_zero(closed), at, add);
      const int x = writer_.read(running.pack.memory, loops_.offset(running.pack.loops, at));
      const int power = pool_.apply(Code::kExp, {pool_.apply(Code::kSub, {x, shift})});
      writer_.write(sum, zero, pool_.apply(Code::kAdd, {writer_.read(sum, zero), power}));
    };
    add(place);
  }

  // A thread holds only its own part of a term, so bound loops take no room.
  CachedTerm make_array(int term, Bits loops) {
    loops &= ~loops_.bound();
    return {writer_.add_memory(Space::kPrivate, body_.terms[term].type, loops_.steps(loops)),
            loops};
  }

  // Clears the accumulator of a reduction, which has a result for each step of `spanned`.
  Goal start(int term, Bits spanned) {
    const Term& reduction = body_.terms[term];
    const Bits folded = own_loops(reduction.integer);
    const Bits lanes = folded & loops_.factored() & ~loops_.bound();
    require(within(folded & loops_.of_kind(LoopKind::kVector), lanes) || threads_ != 0,
            "a reduction over SIMD lanes must be factored");
    require((lanes | (folded & threads_)) == 0 || within(spanned, loops_.bound()),
            "a cached reduction cannot be factored within a block");
    Goal goal{Goal::Kind::kAccumulate, term, loops_of(term) | spanned | folded, reduction.args};
    goal.array.loops = (spanned | lanes) & ~loops_.bound();
    const int64_t size = loops_.steps(goal.array.loops);
    std::vector<int> identities;
    for (size_t part = 0; part < reduction.args.size(); ++part) {
      const Term identity = identity_of(sibling_of(reduction, part));
      goal.parts.push_back(writer_.add_memory(Space::kPrivate, identity.type, size));
      identities.push_back(pool_.add(identity));
    }
    goal.array.memory = goal.parts[reduction.component];
    const size_t depth = writer_.depth();
    write_all(writer_, goal.parts, writer_.begin_loop(pool_.integer(size), true), identities);
    writer_.end_to(depth);
    return goal;
  }

  // The parts of a tuple share one accumulator.
  void accumulate(int term, Bits spanned, Goals& goals) {
    const auto shares = [&](const Goal& goal) {
      return are_siblings(body_.terms[goal.number], body_.terms[term]);
    };
    if (std::none_of(goals.begin(), goals.end(), shares)) goals.push_back(start(term, spanned));
  }

  // Makes a reduction known, with the other parts of its tuple.
  void cache(int term, LoopPlace& place, const std::function<CachedTerm(size_t)>& part) const {
    for (int t = 0; t < body_.terms.size(); ++t) {
      if (t == term || are_siblings(body_.terms[t], body_.terms[term]))
        place.cached[t] = part(body_.terms[t].component);
    }
  }

  // Folds lanes and threads, and makes the results known at `place`.
  void finish(const Goals& accumulators, LoopPlace& place) {
    const auto cache_values = [&](int term, const Partial& partial) {
      cache(term, place, [&](size_t part) { return CachedTerm{.value = partial.values[part]}; });
    };
    // Running sums come second, since they are rescaled by their finished maxima.
    for (const bool running : {false, true}) {
      std::vector<int> shared;
      std::vector<Partial> partials;
      for (const Goal& goal : accumulators) {
        if (goal.running.has_value() != running) continue;
        cache(goal.number, place, [&](size_t part) {
          return CachedTerm{goal.parts[part], goal.array.loops};
        });
        if (!within(goal.array.loops, folded_loops(goal.number))) continue;
        const Partial partial = own_result(goal, place);
        cache_values(goal.number, partial);
        if (loops_.steps(folded_loops(goal.number) & threads_) == 1) continue;
        shared.push_back(goal.number);
        partials.push_back(partial);
      }
      if (shared.empty()) continue;
      const int loop = thread_loop(shared);
      fold_threads(writer_, partials, loops_.bound_value(loop), loops_.steps(bit(loop)));
      for (size_t k = 0; k < shared.size(); ++k) cache_values(shared[k], partials[k]);
    }
  }

  // One thread's result of a reduction.
  Partial own_result(const Goal& goal, const LoopPlace& place) {
    Partial partial =
        fold_array(writer_, goal.parts, loops_.steps(goal.array.loops), body_.terms[goal.number]);
    if (!goal.running) return partial;
    const int own_maximum = writer_.read(goal.running->maximum, pool_.integer(0));
    const int maximum = place.cached.at(phase_.schedule.running_sums().at(goal.number)).value;
    return {{rescale_running_sum(pool_, partial.values[0], own_maximum, maximum)}};
  }

  // The one thread loop that these reductions fold.
  int thread_loop(const std::vector<int>& reductions) const {
    const int last = members(threads_).back();
    const int64_t count = loops_.steps(bit(last));
    for (const int term : reductions) {
      require((folded_loops(term) & threads_) == bit(last), "only the last thread loop can fold");
    }
    require(count == kWarpSize || (count % kWarpSize == 0 && count == loops_.steps(threads_)),
            "threads fold as one warp or as a whole block of warps");
    return last;
  }

  void perform(const Goal& goal, const std::vector<int>& values, const LoopPlace& place) {
    if (goal.running) return add_pack(goal.array.memory, *goal.running, place);
    const int value = values[goal.needs.back()];
    if (goal.kind == Goal::Kind::kStore) return store(goal, values[goal.needs[0]], value);
    const int element = loops_.offset(goal.array.loops, place);
    if (goal.kind != Goal::Kind::kAccumulate)
      return writer_.write(goal.array.memory, element, value);
    const Term& reduction = body_.terms[goal.number];
    Partial total{read_all(writer_, goal.parts, element), reduction.combiner, reduction.reducer};
    std::vector<int> next;
    for (const int need : goal.needs) next.push_back(values[need]);
    combine(pool_, total, next);
    write_all(writer_, goal.parts, element, total.values);
  }

  // Of the blocks and threads that have the same element, the first writes it.
  void store(const Goal& goal, int offset, int value) {
    Bits repeats = loops_.bound() & ~goal.loops;
    const std::optional<int> partial_loop = phase_.schedule.partial_loop();
    if (partial_loop && is_partial_store(goal.number)) {
      const int loop = phase_.schedule.position(*partial_loop);
      const int64_t results = body_.count(free_[goal.needs[0]]);
      offset = pool_.multiply_add(loops_.bound_value(loop), results, offset);
      repeats &= ~bit(loop);
    }
    const size_t depth = writer_.depth();
    for (const int loop : members(repeats)) {
      writer_.begin_if(pool_.apply(Code::kEqual, {loops_.bound_value(loop), pool_.integer(0)}));
    }
    writer_.write(body_.targets[goal.number], offset, value);
    writer_.end_to(depth);
  }

  const KernelPhase& phase_;
  const FlatBody& body_;
  std::vector<Bits> free_;
  NestWriter writer_;
  TermPool& pool_;
  Loops loops_;
  Bits blocks_;
  Bits threads_;
};

}  // namespace

Nest lower(const KernelPhase& phase, std::vector<Memory> memories, DeviceKind device) {
  return Lowering(phase, std::move(memories), device).run();
}

}  // namespace shardwright::internal::codegen
