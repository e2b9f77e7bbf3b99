#include "kernels/te/window.h"

#include <algorithm>
#include <map>

#include "core/base/array.h"
#include "core/expr/te/bounds.h"

namespace shardwright::internal::te {
namespace {

class WindowFinder {
 public:
  WindowFinder(TermPool& pool, const std::function<bool(int64_t)>& fixed)
      : pool_(pool), fixed_(fixed) {}

  // Nothing if the term has no useful bounds.
  std::optional<Window> of(int term) {
    if (!contains({-kMaxElements, kMaxElements}, pool_.ranges()[term])) return std::nullopt;
    const Linear sum = pool_.linear(term);
    Window total{pool_.integer(sum.constant), 1};
    for (const auto& [atom, factor] : sum.factors) {
      const std::optional<Window> part = of_atom(atom);
      if (!part) return std::nullopt;
      const int edge = factor > 0
                           ? part->start
                           : pool_.apply(Code::kAdd, {part->start, pool_.integer(part->size - 1)});
      total = {pool_.multiply_add(edge, factor, total.start),
               total.size + std::abs(factor) * (part->size - 1)};
    }
    return total;
  }

 private:
  // A load may be of what has not been computed yet.
  bool is_fixed(int number) {
    if (const auto known = known_.find(number); known != known_.end()) return known->second;
    const Term& term = pool_[number];
    return known_[number] =
               term.code == Code::kIndex
                   ? fixed_(term.integer)
                   : term.code != Code::kLoad &&
                         std::ranges::all_of(term.args, [&](int arg) { return is_fixed(arg); });
  }

  std::optional<Window> of_atom(int atom) {
    const Interval range = pool_.ranges()[atom];
    if (!contains({-kMaxElements, kMaxElements}, range)) return std::nullopt;
    if (is_fixed(atom)) return Window{atom, 1};
    const Window whole{pool_.integer(range.low), range.high - range.low + 1};
    const Term term = pool_[atom];
    const bool divides = term.code == Code::kDiv || term.code == Code::kFloorDiv;
    if (!divides && term.code != Code::kMin && term.code != Code::kMax) return whole;
    const std::optional<int64_t> n = pool_.constant(term.args[1]);
    const std::optional<Window> inner = n && (!divides || *n > 0) ? of(term.args[0]) : std::nullopt;
    if (!inner) return whole;
    // These never fall, and never rise faster than their argument.
    const int64_t size = divides ? (inner->size + *n - 2) / *n + 1 : inner->size;
    if (size >= whole.size) return whole;
    return Window{pool_.apply(divides ? Code::kFloorDiv : term.code, {inner->start, term.args[1]}),
                  size};
  }

  TermPool& pool_;
  const std::function<bool(int64_t)>& fixed_;
  std::map<int, bool> known_;
};

}  // namespace

Window window_of(TermPool& pool, const std::vector<int>& subscripts, Interval whole,
                 const std::function<bool(int64_t)>& fixed) {
  const Window all{pool.integer(whole.low), whole.high - whole.low + 1};
  WindowFinder finder(pool, fixed);
  std::optional<Window> total;
  for (const int subscript : subscripts) {
    const std::optional<Window> next = finder.of(subscript);
    if (!next) return all;
    if (!total) total = next;
    const std::optional<int64_t> ahead =
        pool.constant(pool.apply(Code::kSub, {next->start, total->start}));
    if (!ahead) return all;
    total = *ahead >= 0 ? Window{total->start, std::max(total->size, *ahead + next->size)}
                        : Window{next->start, std::max(next->size, total->size - *ahead)};
  }
  if (!total || total->size >= all.size) return all;
  // At an edge it slides inward, so that all of it can be computed.
  return {pool.clamp(total->start, {whole.low, whole.high + 1 - total->size}), total->size};
}

}  // namespace shardwright::internal::te
