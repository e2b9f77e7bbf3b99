// Top-k, and routing tokens to experts. Routing is within a group, so no layout changes it. It only
// moves rows, so it and its gradients are look-ups, and nothing is scattered.
#include <fmt/format.h>

#include <limits>

#include "core/ops/families.h"
#include "core/ops/ops.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kMostChosen = 256;
constexpr int64_t kMostSlots = std::numeric_limits<int32_t>::max();

// Each round takes the first of the largest that are left.
Tensors top_k(const Tensor& x, int64_t k) {
  const int64_t size = x.shape().back();
  checked_count("k", k, 1, std::min(size, kMostChosen));
  const Tensor place = iota(x, size);
  Tensors values;
  Tensors indices;
  Tensor free = place >= 0;
  for (int64_t round = 0; round < k; ++round) {
    const Tensor left = is_float(x.dtype())
                            ? ops::where(free, x, -std::numeric_limits<double>::infinity())
                            : ops::where(free, x, x.min({-1}, true));
    const Tensor wins = free & ((x >= left.max({-1}, true)) | ops::isnan(x));
    indices.push_back(ops::where(wins, place, size - 1).min({-1}, true));
    const Tensor chosen = ops::equal(place, indices.back());
    values.push_back(converted(ops::where(chosen, x, 0).sum({-1}, true), x.dtype()));
    free = free & ~chosen;
  }
  return {ops::concat(values, -1), ops::concat(indices, -1)};
}

Tensors top_k_along(const Tensors& x, const Attrs& attrs) {
  const int64_t axis = axis_of(attrs, x[0].ndim());
  const auto last = [&](const Tensor& t) {
    return axis + 1 == t.ndim() ? t : ops::swapaxes(t, axis, -1);
  };
  const Tensors found = top_k(last(x[0]), attr<int64_t>(attrs, "k"));
  return {last(found[0]), last(found[1])};
}

// How many earlier entries of its row are equal to each. Both inputs are the same tensor.
void queue_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const Expr other = body.index(body.shape(1)[1]);
  const Expr same = binary(Code::kEqual, body.load(0, at), body.load(1, {at[0], other}));
  const Expr ahead = binary(Code::kAnd, same, body.position(other) < body.position(at[1]));
  body.store(at, body.reduce(Combiner::kSum, cast(ahead, DType::kInt32), {other}), DType::kInt32);
}

// For each slot of a group, the entry that names it, or -1.
void holders_body(Body& body) {
  const Exprs at = body.indices(body.shape(0));
  const Expr slot = body.index(body.get<int64_t>("slots"));
  const Expr names =
      binary(Code::kEqual, body.load(0, at), cast(body.position(slot), DType::kInt32));
  const Expr entry =
      select(names, cast(body.position(at[1]), DType::kInt32), body.integer(-1, DType::kInt32));
  body.store({at[0], slot}, body.reduce(Combiner::kMax, entry, {at[1]}), DType::kInt32);
}

// table[g, ids[g, ...], :], or zeros for an id that names no row.
void group_rows_body(Body& body) {
  const Exprs table = body.indices(body.shape(0));
  Exprs at = body.indices({body.shape(1).begin() + 1, body.shape(1).end()});
  at.insert(at.begin(), table[0]);
  const Expr id = cast(body.load(1, at), DType::kInt64);
  const Expr matches = binary(Code::kEqual, id, body.position(table[1]));
  const Expr element = body.load(0, table);
  at.push_back(table[2]);
  body.store(at,
             body.reduce(Combiner::kSum, select(matches, element, like(element, 0)), {table[1]}),
             body.dtype(0));
}

Tensor rows_of(const Tensor& table, const Tensor& ids) { return apply("GroupRows", {table, ids}); }

// Joins dimensions 1 and 2.
Tensor flat_tokens(const Tensor& x) {
  Shape shape = x.shape();
  shape[1] *= shape[2];
  shape.erase(shape.begin() + 2);
  return x.reshape(shape);
}

// [groups, experts, capacity]: which of a group's (token, choice) pairs is in each slot.
Tensor holders_of(const Tensor& slots, int64_t experts, int64_t capacity) {
  return apply("SlotHolders", {flat_tokens(converted(slots, DType::kInt32))},
               {{"slots", experts * capacity}})
      .reshape({slots.shape()[0], experts, capacity});
}

Tensor tokens_of(const Tensor& holders, const Tensor& slots) {
  return ops::floor_divide(holders, slots.shape()[2]);
}

void require_dims(std::string_view name, const Tensor& x, int64_t ndim, std::string_view form) {
  if (x.ndim() == ndim) return;
  throw ValueError(fmt::format("{} must be {}, not {}", name, form, to_string(x.shape())));
}

void require_slots(const Tensor& slots, const Shape& begins) {
  require_integer("the slots", slots.dtype());
  require_dims("the slots", slots, 3, "[groups, tokens, k]");
  const Shape shape = slots.shape();
  if (std::equal(begins.begin(), begins.end(), shape.begin())) return;
  throw ValueError(fmt::format("the slots have shape {}, but it must begin with {}",
                               to_string(shape), to_string(begins)));
}

Tensors route(const Tensors& x, const Attrs& attrs) {
  require_float("the logits", x[0].dtype());
  require_dims("the logits", x[0], 3, "[groups, tokens, experts]");
  const int64_t experts = x[0].shape()[2];
  const int64_t capacity = checked_count("capacity", attr<int64_t>(attrs, "capacity"), 1,
                                         kMostSlots / std::max<int64_t>(experts, 1));
  const Tensor shares = ops::softmax(x[0]);
  const Tensors chosen = top_k(shares, attr<int64_t>(attrs, "k"));
  const Tensor ids = chosen[1].astype(DType::kInt32);
  const Tensor line = flat_tokens(ids);
  const Tensor place = apply("QueuePlaces", {line, line}).reshape(ids.shape());
  const Tensor load = ops::equal(ops::expand_dims(ids, -1), iota(ids, experts, DType::kInt32))
                          .astype(shares.dtype())
                          .mean({1, 2});
  return {ops::where(place < capacity, ids * capacity + place, -1),
          attr<bool>(attrs, "normalize") ? chosen[0] / chosen[0].sum({-1}, true) : chosen[0],
          (load * shares.mean({1})).sum({-1}) * experts};
}

Tensor dispatch(const Tensors& x, const Attrs& attrs) {
  require_float("x", x[0].dtype());
  require_dims("x", x[0], 3, "[groups, tokens, width]");
  require_slots(x[1], {x[0].shape()[0], x[0].shape()[1]});
  const int64_t experts = checked_count("experts", attr<int64_t>(attrs, "experts"), 1, kMostSlots);
  const int64_t capacity =
      checked_count("capacity", attr<int64_t>(attrs, "capacity"), 1, kMostSlots / experts);
  return rows_of(x[0], tokens_of(holders_of(x[1], experts, capacity), x[1]));
}

Tensor combine(const Tensors& x, const Attrs& /*attrs*/) {
  require_float("y", x[0].dtype());
  require_dims("y", x[0], 4, "[groups, experts, capacity, width]");
  require_dims("the weights", x[2], 3, "[groups, tokens, k]");
  require_slots(x[1], {x[0].shape()[0], x[2].shape()[1], x[2].shape()[2]});
  return (rows_of(flat_tokens(x[0]), x[1]) * ops::expand_dims(x[2], -1)).sum({2});
}

Tensors combine_gradient(const Backward& b) {
  const Tensor& slots = b.inputs[1];
  const Tensor holders = holders_of(slots, b.x().shape()[1], b.x().shape()[2]);
  const Tensor weights = rows_of(flat_tokens(ops::expand_dims(b.inputs[2], -1)), holders);
  return {rows_of(b.dy(), tokens_of(holders, slots)) * weights, Tensor(),
          (rows_of(flat_tokens(b.x()), slots) * ops::expand_dims(b.dy(), 2)).sum({-1})};
}

}  // namespace

void declare_experts(OpList& op) {
  op("TopK")
      .inputs({"x"})
      .batches(Batching::kAlongAxis)
      .doc(
          "The k largest elements along `axis`, largest first, and their int64 indices. Of equal "
          "elements the first wins. It makes k passes, and k is at most 256.")
      .settings("int k, int axis=-1")
      .function("topk .topk")
      .composite(top_k_along);
  op("RouteTokens")
      .inputs({"logits"})
      .doc(
          "Sends each token of logits[groups, tokens, experts] to its k likeliest experts. Gives "
          "slots[groups, tokens, k], each expert * capacity + a place, or -1 where earlier tokens "
          "of the group have filled the expert; the softmax's weights for those, which "
          "`normalize` scales to sum to 1; and each group's balancing loss, 1 for an even load.")
      .settings("int k, int capacity, bool normalize=True")
      .function("route_tokens")
      .traits(kWide)
      .composite(route);
  op("DispatchTokens")
      .inputs({"x", "slots"})
      .doc(
          "Copies the rows of x[groups, tokens, width] to their slots in [groups, experts, "
          "capacity, width]. Free slots are 0. A group may name a slot only once.")
      .settings("int experts, int capacity")
      .function("dispatch_tokens")
      .composite(dispatch)
      .gradient(
          [](const Backward& b) { return rows_of(flat_tokens(b.dy()), b.inputs[1]).sum({2}); });
  op("CombineTokens")
      .inputs({"y", "slots", "weights"})
      .doc(
          "The inverse of DispatchTokens: for each token, the weighted sum of its slots' rows of "
          "y.")
      .function("combine_tokens")
      .composite(combine)
      .gradient(combine_gradient);
  op("QueuePlaces").inputs({"ids", "others"}).body(queue_body);
  op("SlotHolders").inputs({"slots"}).body(holders_body);
  op("GroupRows").inputs({"table", "ids"}).traits(kLookup).body(group_rows_body);
}

}  // namespace shardwright::internal
