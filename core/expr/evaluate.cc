#include "core/expr/evaluate.h"

#include <fmt/format.h>

#include <bit>
#include <map>

#include "core/base/element.h"
#include "core/base/error.h"

namespace shardwright::internal {
namespace {

class Evaluator {
 public:
  Evaluator(const Call& call, const Operands& operands)
      : call_(call),
        body_(call.body),
        operands_(operands),
        free_(free_indices(body_)),
        at_(body_.extents.size()),
        values_(body_.terms.size()),
        known_at_(body_.terms.size(), -1),
        changed_at_(body_.extents.size(), 0) {}

  // Every store is computed before any is written, as an output may be an input.
  void run() {
    std::vector<std::vector<std::pair<int64_t, Scalar>>> results(body_.stores.size());
    for (size_t k = 0; k < results.size(); ++k) {
      const Store& store = body_.stores[k];
      uint64_t mask = 0;
      for (int subscript : store.at) mask |= free_[subscript];
      for_each(mask, [&] {
        const int64_t offset = offset_in(call_.outputs[k], store.at);
        results[k].emplace_back(offset, value_of(store.value));
      });
    }
    for (size_t k = 0; k < results.size(); ++k) {
      const DType dtype = call_.outputs[k].dtype;
      for (const auto& [offset, value] : results[k]) {
        if (is_float(dtype)) {
          store_element(dtype, operands_.outputs[k], offset, value.real);
        } else {
          store_element(dtype, operands_.outputs[k], offset, value.integer);
        }
      }
    }
  }

 private:
  void move_index(size_t index, int64_t to) {
    at_[index] = to;
    changed_at_[index] = ++clock_;
  }

  // Visits every value of the indices in `mask`, and leaves them as they were.
  template <typename Visit>
  void for_each(uint64_t mask, const Visit& visit) {
    std::vector<std::pair<size_t, int64_t>> saved;
    int64_t count = 1;
    for (size_t i = at_.size(); i-- > 0;) {
      if ((mask >> i & 1) == 0) continue;
      saved.emplace_back(i, at_[i]);
      count *= body_.extents[i];
      move_index(i, 0);
    }
    for (int64_t n = 0; n < count; ++n) {
      visit();
      for (const auto& [index, old] : saved) {
        move_index(index, (at_[index] + 1) % body_.extents[index]);
        if (at_[index] != 0) break;
      }
    }
    for (const auto& [index, old] : saved) move_index(index, old);
  }

  bool is_known(int term) const {
    for (uint64_t mask = free_[term]; mask != 0; mask &= mask - 1) {
      if (changed_at_[std::countr_zero(mask)] > known_at_[term]) return false;
    }
    return known_at_[term] >= 0;
  }

  // Recurses only as deep as one kernel's expression.
  Scalar value_of(int term) {
    if (!is_known(term)) {
      values_[term] = compute(body_.terms[term]);
      known_at_[term] = clock_;
    }
    return values_[term];
  }

  int64_t offset_in(const View& view, const TermList& subscripts) {
    int64_t offset = 0;
    for (size_t d = 0; d < subscripts.size(); ++d) {
      const int64_t subscript = value_of(subscripts[d]).integer;
      if (subscript < 0 || subscript >= view.shape.at(d)) {
        throw Error(fmt::format("\"{}\" reaches element {} in dimension {} of shape {}", call_.name,
                                subscript, d, to_string(view.shape)));
      }
      offset += subscript * view.strides[d];
    }
    return offset;
  }

  Scalar load(const Term& term) {
    const View& view = call_.inputs.at(term.integer);
    const std::byte* data = operands_.inputs[term.integer];
    const int64_t offset = offset_in(view, term.args);
    return is_float(view.dtype) ? of_real(load_element<double>(view.dtype, data, offset))
                                : of_integer(load_element<int64_t>(view.dtype, data, offset));
  }

  // Results are memoised. Otherwise a column of sums that read a row's sum would compute that sum
  // again for every element.
  Scalar reduce(const Term& term) {
    int64_t place = 0;
    for (uint64_t mask = free_[&term - body_.terms.data()]; mask != 0; mask &= mask - 1) {
      place = place * body_.extents[std::countr_zero(mask)] + at_[std::countr_zero(mask)];
    }
    if (const auto known = reduced_.find({&term, place}); known != reduced_.end())
      return known->second;
    std::vector<Scalar> total;
    for (size_t part = 0; part < term.args.size(); ++part) {
      const Term identity = identity_of(sibling_of(term, part));
      total.push_back({identity.real, identity.integer});
    }
    std::vector<Scalar> next(total.size());
    for_each(term.integer, [&] {
      for (size_t part = 0; part < next.size(); ++part) next[part] = value_of(term.args[part]);
      total = combine(term, total, next);
    });
    return reduced_[{&term, place}] = total[term.component];
  }

  Scalar compute(const Term& term) {
    if (term.code == Code::kLoad) return load(term);
    if (term.code == Code::kReduce) return reduce(term);
    std::array<Scalar, 3> args;
    for (size_t a = 0; a < term.args.size(); ++a) args.at(a) = value_of(term.args[a]);
    switch (term.code) {
      case Code::kConstant:
        return {term.real, term.integer};
      case Code::kIndex:
      case Code::kPosition:
        return of_integer(at_[term.integer]);
      case Code::kKey:
        return of_integer(term.integer);
      case Code::kArgument:
        return of_integer(operands_.arguments.at(term.integer));
      default:
        return evaluate_operation(term, body_.terms[term.args[0]].type, args);
    }
  }

  const Call& call_;
  const Compute& body_;
  const Operands& operands_;
  std::vector<uint64_t> free_;
  Shape at_;
  // A term's value holds until one of its indices moves.
  std::vector<Scalar> values_;
  std::vector<int64_t> known_at_;
  std::vector<int64_t> changed_at_;
  std::map<std::pair<const Term*, int64_t>, Scalar> reduced_;
  int64_t clock_ = 0;
};

}  // namespace

void evaluate(const Call& call, const Operands& operands) { Evaluator(call, operands).run(); }

}  // namespace shardwright::internal
