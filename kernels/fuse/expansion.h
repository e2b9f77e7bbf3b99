// What a node's expansion writes its steps with.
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
  // Copies those inputs that are not dense first, and returns the outputs.
  std::vector<View> emit_with_dense_inputs(Call call);
  // Tells the user that the present node takes a slow path. It fills in the node's name.
  void note_slow(SlowNode slow);

  // A new, dense buffer.
  View temporary(DType dtype, const Shape& shape);
  // Between views of one shape, converting the type if it differs.
  void copy(const View& from, const View& to);
  View dense_copy(const View& from, DType dtype);
  // `from` itself if it is contiguous and of that type, else a copy; either way in `shape`.
  View dense(const View& from, DType dtype, const Shape& shape);
  void fill_with_zeros(const View& view);

  // The steps so far. Every value of the graph has a buffer, and none is live out yet.
  Steps finish();

 private:
  std::shared_ptr<Ir> graph_;
  Target target_;
  std::string name_;
  Role role_ = Role::kForward;
  Steps steps_;
  Memo<Call, Call> coalesced_;
};

}  // namespace shardwright::internal::fuse
