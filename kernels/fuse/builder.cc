#include "kernels/fuse/builder.h"

#include <algorithm>
#include <cmath>

#include "core/base/promotion.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

// Keeps the axes sorted by term, with one for each, and leaves out those that move nothing.
void add_axis(Address& address, const AddressAxis& axis) {
  if (axis.extent == 1 || axis.stride == 0) return;
  const auto place =
      std::find_if(address.axes.begin(), address.axes.end(),
                   [&](const AddressAxis& other) { return other.term >= axis.term; });
  if (place == address.axes.end() || place->term != axis.term) {
    address.axes.insert(place, axis);
  } else {
    place->stride += axis.stride;
    place->extent = std::min(place->extent, axis.extent);
  }
}

void add_multiple(Address& sum, int64_t times, const Address& address) {
  sum.offset += times * address.offset;
  for (const AddressAxis& axis : address.axes) {
    add_axis(sum, {axis.term, axis.extent, axis.stride * times});
  }
}

// The view of `of`'s buffer that has a dimension for each axis, and its subscripts.
std::pair<View, TermList> subscripted(const View& of, const Address& address) {
  View view{of.buffer, of.dtype, address.offset, {}, {}};
  TermList subscripts;
  for (const AddressAxis& axis : address.axes) {
    view.shape.push_back(axis.extent);
    view.strides.push_back(axis.stride);
    subscripts.push_back(axis.term);
  }
  return {std::move(view), std::move(subscripts)};
}

int64_t intern(std::vector<View>& views, const View& view) {
  const int64_t number = std::find(views.begin(), views.end(), view) - views.begin();
  if (number == views.size()) views.push_back(view);
  return number;
}

std::vector<bool> used_terms(const Compute& body) {
  std::vector<bool> used(body.terms.size());
  for (const Store& store : body.stores) {
    used[store.value] = true;
    for (int subscript : store.at) used[subscript] = true;
  }
  for (size_t term = used.size(); term-- > 0;) {
    if (!used[term]) continue;
    for (int arg : body.terms[term].args) used[arg] = true;
  }
  return used;
}

}  // namespace

CallBuilder::CallBuilder(Shape extents) {
  constexpr size_t kUsualTerms = 32;
  call_.body.terms.reserve(kUsualTerms);
  call_.body.extents = std::move(extents);
  for (int64_t index = 0; index < call_.body.extents.size(); ++index) {
    call_.body.terms.push_back({.code = Code::kIndex, .integer = index});
  }
}

std::vector<Address> CallBuilder::indices() const {
  const Shape& extents = call_.body.extents;
  std::vector<Address> result(extents.size());
  for (int index = 0; index < extents.size(); ++index) {
    if (extents[index] > 1) result[index].axes = {{index, extents[index], 1}};
  }
  return result;
}

std::vector<Address> CallBuilder::spanning(const Shape& extents) const {
  std::vector<Address> result;
  int next = 0;
  for (int64_t left : extents) {
    result.emplace_back();
    for (; left > 1; ++next) {
      left /= call_.body.extents[next];
      add_axis(result.back(), {next, call_.body.extents[next], left});
    }
  }
  return result;
}

int CallBuilder::add(const Term& term) {
  // Bodies are short, and fusion bounds their growth.
  std::vector<Term>& terms = call_.body.terms;
  const auto same = std::find_if(terms.begin(), terms.end(), [&](const Term& other) {
    return other == term && std::signbit(other.real) == std::signbit(term.real);
  });
  const int number = static_cast<int>(same - terms.begin());
  if (same == terms.end()) terms.push_back(term);
  return number;
}

int CallBuilder::integer(int64_t value) { return add({.code = Code::kConstant, .integer = value}); }

int CallBuilder::arithmetic(Code code, int a, int b) { return add({.code = code, .args = {a, b}}); }

int CallBuilder::value_of(const Address& address) {
  std::optional<int> sum;
  if (address.offset != 0 || address.axes.empty()) sum = integer(address.offset);
  for (const AddressAxis& axis : address.axes) {
    const int part =
        axis.stride == 1 ? axis.term : arithmetic(Code::kMul, axis.term, integer(axis.stride));
    sum = sum ? arithmetic(Code::kAdd, *sum, part) : part;
  }
  return sum.value_or(0);
}

int CallBuilder::load(const View& view, const Address& address) {
  auto [input, subscripts] = subscripted(view, address);
  return add({Code::kLoad, view.dtype, std::move(subscripts), intern(call_.inputs, input)});
}

int CallBuilder::zero(DType type) {
  if (!is_half(type)) return add({Code::kConstant, type});
  return add({Code::kCast, type, {add({Code::kConstant, DType::kFloat32})}});
}

// A float that is widened and then narrowed again is what it was.
int CallBuilder::cast(const Term& term) {
  const Term& wide = call_.body.terms[term.args[0]];
  const bool round_trip = wide.code == Code::kCast && is_float(term.type) && is_float(wide.type) &&
                          size_of(wide.type) > size_of(term.type) &&
                          call_.body.terms[wide.args[0]].type == term.type;
  return round_trip ? wide.args[0] : add(term);
}

int CallBuilder::reduction(Term term, const Shape& extents, const std::vector<Address>& indices) {
  const int rank = static_cast<int>(call_.body.extents.size());
  int64_t bits = 0;
  for (int index : set_bits(term.integer)) {
    if (extents[index] == 0) return add(identity_of(term));
    for (const AddressAxis& axis : indices[index].axes) {
      if (axis.term < rank) bits |= int64_t{1} << axis.term;
    }
  }
  term.integer = bits;
  return bits == 0 ? term.args[term.component] : add(term);
}

CallBuilder::Imported CallBuilder::import(const Call& source, const std::vector<Address>& indices,
                                          const Supplier& supplier) {
  const auto forms = affine_forms(source.body);
  Imported result;
  result.terms.reserve(source.body.terms.size());
  const auto address_of = [&](const View& view, const TermList& subscripts) {
    Address address{view.offset, {}};
    for (size_t dim = 0; dim < subscripts.size(); ++dim) {
      const std::optional<Affine>& form = forms[subscripts[dim]];
      if (!form || !form->rises()) {
        add_axis(address, {result.terms[subscripts[dim]], view.shape[dim], view.strides[dim]});
        continue;
      }
      address.offset += form->constant * view.strides[dim];
      for (size_t i = 0; i < indices.size(); ++i) {
        add_multiple(address, form->factors[i] * view.strides[dim], indices[i]);
      }
    }
    return address;
  };
  const auto translate = [&](Term term) {
    if (term.code == Code::kIndex) return value_of(indices[term.integer]);
    if (term.code == Code::kLoad) {
      const View& view = source.inputs[term.integer];
      // Nothing can depend on a load from an empty tensor.
      if (element_count(view.shape) == 0) return zero(view.dtype);
      const Address address = address_of(view, term.args);
      const std::optional<int> supplied = supplier ? supplier(view, address) : std::nullopt;
      return supplied ? *supplied : load(view, address);
    }
    for (int& arg : term.args) arg = result.terms[arg];
    if (term.code == Code::kReduce) return reduction(term, source.body.extents, indices);
    return term.code == Code::kCast ? cast(term) : add(term);
  };

  for (const Term& term : source.body.terms) result.terms.push_back(translate(term));
  for (size_t k = 0; k < source.outputs.size(); ++k) {
    result.targets.push_back(address_of(source.outputs[k], source.body.stores[k].at));
  }
  return result;
}

void CallBuilder::store(const View& view, const Address& address, int value) {
  auto [output, subscripts] = subscripted(view, address);
  call_.outputs.push_back(std::move(output));
  call_.body.stores.push_back({std::move(subscripts), value});
}

void CallBuilder::append(const Call& source, const std::vector<Address>& indices,
                         const Supplier& supplier) {
  const Imported imported = import(source, indices, supplier);
  for (size_t k = 0; k < source.outputs.size(); ++k) {
    if (element_count(source.outputs[k].shape) == 0) continue;
    store(source.outputs[k], imported.targets[k], imported.terms[source.body.stores[k].value]);
  }
}

Call CallBuilder::finish(std::string name) const {
  Call call{.name = std::move(name), .outputs = call_.outputs};
  call.body.extents = call_.body.extents;
  call.body.terms.reserve(call_.body.terms.size());
  const std::vector<bool> used = used_terms(call_.body);
  std::vector<int> numbers(used.size());
  for (size_t old = 0; old < used.size(); ++old) {
    if (!used[old]) continue;
    numbers[old] = static_cast<int>(call.body.terms.size());
    Term& term = call.body.terms.emplace_back(call_.body.terms[old]);
    for (int& arg : term.args) arg = numbers[arg];
    if (term.code == Code::kLoad) term.integer = intern(call.inputs, call_.inputs[term.integer]);
  }
  for (Store store : call_.body.stores) {
    store.value = numbers[store.value];
    for (int& subscript : store.at) subscript = numbers[subscript];
    call.body.stores.push_back(std::move(store));
  }
  return call;
}

}  // namespace shardwright::internal::fuse
