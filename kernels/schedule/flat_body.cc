#include "kernels/schedule/flat_body.h"

#include <bit>
#include <functional>
#include <numeric>

#include "core/expr/term_pool.h"

namespace shardwright::internal::codegen {
namespace {

Memory memory_of(const View& view, Space space, int64_t place) {
  const int64_t width = size_of(view.dtype);
  const int64_t size = element_count(view.shape) == 0 ? 0 : reach(view) / width - view.offset;
  return {space, view.dtype, size, place, std::gcd(view.offset * width, kWidestAccess)};
}

int append_view_offset(FlatBody& body, const View& view, const TermList& subscripts) {
  int offset = body.append({});
  for (size_t d = 0; d < subscripts.size(); ++d) {
    // A subscript is in bounds, so along an extent of 1 it is 0.
    if (view.shape[d] > 1) offset = body.append_scaled(offset, subscripts[d], view.strides[d]);
  }
  return offset;
}

// Copies a body's terms through `make`, which gets each with its arguments renumbered, and returns
// its new number. Returns the renumbered stores.
std::vector<Store> rewrite(const Compute& compute, const std::function<int(int, Term)>& make) {
  std::vector<int> numbers;
  for (Term term : compute.terms) {
    for (int& arg : term.args) arg = numbers[arg];
    numbers.push_back(make(static_cast<int>(numbers.size()), std::move(term)));
  }
  std::vector<Store> stores = compute.stores;
  for (Store& store : stores) {
    for (int& subscript : store.at) subscript = numbers[subscript];
    store.value = numbers[store.value];
  }
  return stores;
}

FlatBody without_unused_terms(const FlatBody& body) {
  std::vector<bool> used(body.terms.size());
  for (const Store& store : body.stores) used[store.at[0]] = used[store.value] = true;
  for (size_t t = used.size(); t-- > 0;) {
    if (!used[t]) continue;
    for (const int arg : body.terms[t].args) used[arg] = true;
  }
  FlatBody result{{body.extents}, body.targets};
  result.stores =
      rewrite(body, [&](int number, Term term) { return used[number] ? result.append(term) : -1; });
  return result;
}

int simplify_reduction(TermPool& pool, const Shape& extents, Term term) {
  for (const int index : members(term.integer)) {
    if (extents[index] == 0) return pool.add(identity_of(term));
    if (extents[index] == 1) term.integer &= ~static_cast<int64_t>(bit(index));
  }
  return term.integer == 0 ? term.args[term.component] : pool.add(term);
}

}  // namespace

std::vector<int> members(Bits set) {
  std::vector<int> numbers;
  for (; set != 0; set &= set - 1) numbers.push_back(std::countr_zero(set));
  return numbers;
}

int FlatBody::append(Term term) {
  terms.push_back(std::move(term));
  return static_cast<int>(terms.size()) - 1;
}

int FlatBody::append_scaled(int sum, int term, int64_t factor) {
  const int scale = append({.integer = factor});
  const int product = append({.code = Code::kMul, .args = {term, scale}});
  return append({.code = Code::kAdd, .args = {sum, product}});
}

int FlatBody::append_offset(const std::vector<int>& order) {
  int offset = append({});
  for (const int index : order) {
    const int position = append({.code = Code::kIndex, .integer = index});
    offset = append_scaled(position, offset, extents[index]);
  }
  return offset;
}

void FlatBody::add_store(int target, Store store) {
  targets.push_back(target);
  stores.push_back(std::move(store));
}

int64_t FlatBody::count(Bits indices) const {
  int64_t product = 1;
  for (const int index : members(indices)) product *= extents[index];
  return product;
}

std::vector<Memory> memories_of(const Call& call) {
  std::vector<Memory> memories;
  for (int k = 0; k < call.inputs.size(); ++k) {
    memories.push_back(memory_of(call.inputs[k], Space::kInput, k));
  }
  for (int k = 0; k < call.outputs.size(); ++k) {
    memories.push_back(memory_of(call.outputs[k], Space::kOutput, k));
  }
  return memories;
}

FlatBody flatten(const Call& call) {
  FlatBody body{{call.body.extents}};
  body.stores = rewrite(call.body, [&](int, Term term) {
    if (term.code == Code::kLoad) {
      const View& view = call.inputs[term.integer];
      // Nothing can be loaded from an empty input, so the value is never used.
      if (element_count(view.shape) == 0) return body.append({.type = term.type});
      term.args = {append_view_offset(body, view, term.args)};
    }
    return body.append(term);
  });
  for (size_t k = 0; k < body.stores.size(); ++k) {
    body.stores[k].at = {append_view_offset(body, call.outputs[k], body.stores[k].at)};
    body.targets.push_back(static_cast<int>(call.inputs.size() + k));
  }
  return simplify(body);
}

FlatBody simplify(const FlatBody& body) {
  TermPool pool;
  FlatBody result{{body.extents}, body.targets};
  result.stores = rewrite(body, [&](int, Term term) {
    if (term.code == Code::kReduce) return simplify_reduction(pool, body.extents, term);
    if (term.code != Code::kIndex) return pool.add(term);
    return pool.variable(term.integer, {0, std::max<int64_t>(body.extents[term.integer] - 1, 0)});
  });
  result.terms = pool.terms();
  return without_unused_terms(result);
}

FlatBody transform(const FlatBody& body, const std::function<int(FlatBody&, int, Term)>& make) {
  FlatBody result{{body.extents}, body.targets};
  result.stores =
      rewrite(body, [&](int number, Term term) { return make(result, number, std::move(term)); });
  return simplify(result);
}

FlatBody restrict_index(FlatBody body, int index, Range range) {
  body.extents[index] = range.size();
  return transform(body, [&](FlatBody& result, int, const Term& term) {
    const int number = result.append(term);
    if (term.code != Code::kIndex || term.integer != index) return number;
    return result.append_scaled(result.append({.integer = range.begin}), number, 1);
  });
}

FlatBody select_stores(const FlatBody& body, const std::vector<int>& stores) {
  FlatBody result{{body.extents, body.terms}};
  for (const int store : stores) result.add_store(body.targets[store], body.stores[store]);
  return without_unused_terms(result);
}

}  // namespace shardwright::internal::codegen
