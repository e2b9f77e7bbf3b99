// Look-ups. One is declared as a sum over `where(id == position, value, 0)`. Summed over the
// positions it is a gather, which is one load in generated code. Summed over the ids it is the
// library call "scatter_add":
//
// (ids[n], rows[n, width]) -> table[height, width], all dense. Row i is added to table row
// ids[i] - argument 0, in the order of i, and skipped if that is outside the table. The table is
// first zeroed, unless attribute "accumulate". ids are int32 or int64. rows has the table's type,
// float32 or float64, or is bfloat16 for a float32 table. With attribute "largest", each element
// is instead the largest that it is given, or minus infinity. A GPU adds long runs in pieces.
#include <bit>

#include "core/op/op.h"
#include "kernels/fuse/builder.h"
#include "kernels/fuse/expansion.h"
#include "kernels/fuse/views.h"
#include "kernels/library_call.h"

namespace shardwright::internal {
namespace fuse {
namespace {

constexpr CallKind kScatterAddCall("scatter_add");

struct LookupMatch {
  uint64_t summed = 0;
  // Terms.
  int id = 0;
  int position = 0;
  int value = 0;
  // The table's index, and the launch argument that is added to it, if any.
  int index = 0;
  std::vector<int> arguments;
  bool largest = false;  // In place of the sum.
};

std::optional<LookupMatch> match_lookup(const Compute& body) {
  const Term& sum = uncast(body, body.stores[0].value);
  if (sum.code != Code::kReduce || sum.combiner > Combiner::kMax) return std::nullopt;
  const Term& select = uncast(body, sum.args[0]);
  if (select.code != Code::kSelect) return std::nullopt;
  const Term& equal = body.terms[select.args[0]];
  if (equal.code != Code::kEqual) return std::nullopt;

  LookupMatch lookup{static_cast<uint64_t>(sum.integer), equal.args[0], equal.args[1],
                     select.args[1]};
  lookup.largest = sum.combiner == Combiner::kMax;
  if (uncast(body, lookup.id).code != Code::kLoad) std::swap(lookup.id, lookup.position);
  const Term& position = body.terms[lookup.position];
  TermList parts{lookup.position};
  if (position.code == Code::kAdd) parts = position.args;
  const uint64_t indices = plain_indices(body, parts);
  for (int part : parts) {
    const Term& term = body.terms[part];
    if (term.code == Code::kArgument) lookup.arguments.push_back(static_cast<int>(term.integer));
  }
  if (!std::has_single_bit(indices) || lookup.arguments.size() + 1 != parts.size()) {
    return std::nullopt;
  }
  lookup.index = std::countr_zero(indices);
  return lookup;
}

// Takes the one term of the sum that can match. If the id is outside the table, it does not match
// the nearest position either, so the body's own condition gives the zero.
void expand_gather(const Call& node, const LookupMatch& lookup, Emitter& emitter) {
  CallBuilder builder(node.body.extents);
  std::vector<Address> indices = builder.indices();
  indices[lookup.index] = {};
  const std::vector<int> at_start = builder.import(node, indices).terms;

  const int64_t height = node.body.extents[lookup.index];
  const int first = at_start[lookup.position];
  const int last = builder.arithmetic(Code::kAdd, first, builder.integer(height - 1));
  const int nearest = builder.arithmetic(
      Code::kMin, builder.arithmetic(Code::kMax, at_start[lookup.id], first), last);
  indices[lookup.index].axes = {{builder.arithmetic(Code::kSub, nearest, first), height, 1}};
  builder.append(node, indices);
  emitter.emit(builder.finish({}));
}

// Where each id is for one element: its place in the flattened table.
View flat_ids(const Call& node, const LookupMatch& lookup, const std::vector<int>& across,
              Emitter& emitter) {
  const Shape& extents = node.body.extents;
  CallBuilder builder(extents);
  std::vector<Address> indices = builder.indices();
  indices[lookup.index] = {};
  const std::vector<int> terms = builder.import(node, indices).terms;
  const int row = builder.arithmetic(Code::kSub, terms[lookup.id], terms[lookup.position]);
  // An id outside the table then gives a place just outside the flattened one.
  int place =
      builder.arithmetic(Code::kMin, builder.arithmetic(Code::kMax, row, builder.integer(-1)),
                         builder.integer(extents[lookup.index]));
  for (const int index : across) {
    place = builder.arithmetic(Code::kMul, place, builder.integer(extents[index]));
    if (extents[index] > 1) place = builder.arithmetic(Code::kAdd, place, index);
  }
  std::vector<int> order = set_bits(lookup.summed);
  order.insert(order.end(), across.begin(), across.end());
  Address address;
  int64_t count = 1;
  for (auto index = order.rbegin(); index != order.rend(); count *= extents[*index++]) {
    if (extents[*index] > 1)
      address.axes.insert(address.axes.begin(), {*index, extents[*index], count});
  }
  View ids = emitter.temporary(DType::kInt64, {count});
  builder.store(ids, address, place);
  emitter.emit(builder.finish({}));
  return ids;
}

bool expand_scatter_add(const Call& node, const LookupMatch& lookup, Emitter& emitter) {
  const Compute& body = node.body;
  const Term& id = uncast(body, lookup.id);
  const Term& value = uncast(body, lookup.value);
  const Accesses accesses(node);
  if (id.code != Code::kLoad || value.code != Code::kLoad || !is_float(value.type)) return false;
  const std::optional<View> ids = accesses.load(id);
  const std::optional<View> rows = accesses.load(value);
  const std::optional<View> table = accesses.store(0);
  const bool by_element = (free_indices(body)[lookup.id] & ~lookup.summed) != 0;
  if (!ids || !rows || !table) return false;

  const std::vector<int> summed = set_bits(lookup.summed);
  const std::vector<int> across = by_stride(
      *table, set_bits(plain_indices(body, body.stores[0].at) & ~(uint64_t{1} << lookup.index)));
  const auto before_across = [&](std::vector<int> leading) {
    leading.insert(leading.end(), across.begin(), across.end());
    return leading;
  };
  const int64_t count = element_count(pick(*ids, summed).shape);
  const int64_t width = element_count(pick(*table, across).shape);
  const View wanted = pick(*table, before_across({lookup.index}));
  const DType sum_type = uncast(body, body.stores[0].value).type;
  const bool widens =
      rows->dtype == DType::kBFloat16 && sum_type == DType::kFloat32 && !lookup.largest;
  const DType id_type = ids->dtype == DType::kInt32 ? DType::kInt32 : DType::kInt64;
  const bool in_place = wanted.dtype == sum_type && is_contiguous(wanted);
  const View written = in_place ? wanted : emitter.temporary(sum_type, wanted.shape);

  Call call{.kind = kScatterAddCall, .attrs = {{"accumulate", false}}};
  if (lookup.largest) call.attrs["largest"] = true;
  if (!by_element) call.arguments = lookup.arguments;
  const int64_t parts = by_element ? width : 1;
  call.inputs = {by_element ? flat_ids(node, lookup, across, emitter)
                            : emitter.dense(pick(*ids, summed), id_type, {count}),
                 emitter.dense(pick(*rows, before_across(summed)), widens ? rows->dtype : sum_type,
                               {count * parts, width / parts})};
  call.outputs = {emitter.dense(written, sum_type, {wanted.shape[0] * parts, width / parts})};
  emitter.emit(std::move(call));
  if (!in_place) emitter.copy(written, wanted);
  return true;
}

bool expand_lookup(const Node& node, const Call& generated, Emitter& emitter) {
  if (!node.op->is(kLookup)) return false;
  const std::optional<LookupMatch> lookup = match_lookup(generated.body);
  if (!lookup) return false;
  if (lookup->summed == uint64_t{1} << lookup->index) {
    expand_gather(generated, *lookup, emitter);
    return true;
  }
  return (lookup->summed >> lookup->index & 1) == 0 &&
         expand_scatter_add(generated, *lookup, emitter);
}

bool has_scatter_add_types(const Call& call, const Target& /*target*/) {
  const DType ids = call.inputs[0].dtype;
  const DType rows = call.inputs[1].dtype;
  const DType table = call.outputs[0].dtype;
  return (ids == DType::kInt32 || ids == DType::kInt64) && is_wide_float(table) &&
         (rows == table || (rows == DType::kBFloat16 && table == DType::kFloat32));
}

// When it accumulates, it touches only the table's rows that its ids name.
int64_t scatter_add_bytes_written(const Call& call) {
  const View& touched = has_flag(call, "accumulate") ? call.inputs[1] : call.outputs[0];
  return element_count(touched.shape) * size_of(call.outputs[0].dtype);
}

}  // namespace
}  // namespace fuse

LibraryCallEntry scatter_add_call() {
  return {
      .kind = fuse::kScatterAddCall,
      .match_body = fuse::expand_lookup,
      .can_accumulate = [](const Call& call) { return !has_flag(call, "largest"); },
      .has_operands =
          [](const Call& call, const Target&) {
            return has_dimensions(call, {1, 2}, {2});
          },
      .has_types = fuse::has_scatter_add_types,
      .most_bytes_written = fuse::scatter_add_bytes_written,
  };
}

}  // namespace shardwright::internal
