// What a node's expansion writes its steps with, and the expansions that are not a plain body.
#pragma once

#include <memory>
#include <vector>

#include "core/base/memo.h"
#include "kernels/fuse/steps.h"

namespace shardwright::internal::fuse {

class Emitter {
 public:
  Emitter(std::shared_ptr<Ir> graph, const Target& target)
      : graph_(std::move(graph)), target_(target) {}

  const Target& target() const { return target_; }

  // Later steps take their name and role from this.
  void begin(const Origin& origin) {
    name_ = origin.name;
    role_ = origin.role;
  }

  void emit(Call call);
  void warn(const std::string& text);

  // A new, dense buffer.
  View temporary(DType dtype, const Shape& shape);
  // Between views of one shape, converting the type if it differs.
  void copy(const View& from, const View& to);
  View dense_copy(const View& from, DType dtype);
  // `from` itself if it is contiguous and of that type, else a copy; either way in `shape`.
  View dense(const View& from, DType dtype, const Shape& shape);
  void fill_with_zeros(const View& view);

  // The steps so far. Every value of the graph has a buffer, none of them kept yet.
  Steps finish();

 private:
  std::shared_ptr<Ir> graph_;
  Target target_;
  std::string name_;
  Role role_ = Role::kForward;
  Steps steps_;
  Memo<Call, Call> coalesced_;
};

// Each takes a node as a generated call with nothing empty in it. Where the body is one that it
// knows, it emits steps that compute the same, and returns true.
bool expand_contraction(const Call& node, Emitter& emitter);
bool expand_lookup(const Call& node, Emitter& emitter);

// `call` is a kAttention or kAttentionGrad over any views. False asks for the pure expansion.
bool expand_attention(Call call, Emitter& emitter);

// `call` is a kConvolve over any views.
void expand_convolution(Call call, Emitter& emitter);

// `call` is a kLapack over a node's row-major operands. Gives where each of its results lies.
std::vector<View> expand_lapack(Call call, Emitter& emitter);

}  // namespace shardwright::internal::fuse
