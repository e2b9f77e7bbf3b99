// The largest elements, and the parts of a mixture-of-experts layer.
#pragma once

#include "core/graph/primitive.h"

namespace shardwright::ops {

// Through `apply`, it gives the values and their indices.
struct TopK : Primitive {
  explicit TopK(int64_t k, int64_t axis = -1) : Primitive("TopK", {{"k", k}, {"axis", axis}}) {}
};
inline std::vector<Tensor> topk(const Operand& x, int64_t k, int64_t axis = -1) {
  return TopK(k, axis).apply({x});
}

// Through `apply`, it gives each token's slots, their weights, and each group's balancing loss.
struct RouteTokens : Primitive {
  RouteTokens(int64_t k, int64_t capacity, bool normalize = true)
      : Primitive("RouteTokens", {{"k", k}, {"capacity", capacity}, {"normalize", normalize}}) {}
};
inline std::vector<Tensor> route_tokens(const Operand& logits, int64_t k, int64_t capacity,
                                        bool normalize = true) {
  return RouteTokens(k, capacity, normalize).apply({logits});
}

struct DispatchTokens : Primitive {
  DispatchTokens(int64_t experts, int64_t capacity)
      : Primitive("DispatchTokens", {{"experts", experts}, {"capacity", capacity}}) {}
};
inline Tensor dispatch_tokens(const Operand& x, const Operand& slots, int64_t experts,
                              int64_t capacity) {
  return DispatchTokens(experts, capacity)(x, slots);
}

struct CombineTokens : Primitive {
  CombineTokens() : Primitive("CombineTokens") {}
};
inline Tensor combine_tokens(const Operand& y, const Operand& slots, const Operand& weights) {
  return CombineTokens()(y, slots, weights);
}

}  // namespace shardwright::ops
