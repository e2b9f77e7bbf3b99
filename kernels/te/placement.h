// Bound inference: where each stage is computed, which part of it, and in which buffer.
#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "core/expr/term_pool.h"
#include "kernels/te/stages.h"

namespace shardwright::internal::te {

// The part of one tensor that is in memory. A kLoad term's `integer` is a buffer's number, and its
// subscripts count within the whole tensor.
struct StageBuffer {
  std::string name;
  codegen::Space space = codegen::Space::kWorkspace;
  DType dtype = DType::kFloat32;
  std::vector<int> starts;  // Terms.
  Shape shape;
  Shape strides;
  int64_t place = 0;  // Among the inputs, or among the outputs.
};

struct Loop {
  std::string name;
  int64_t extent = 1;
  Annotation annotation;
  bool reduces = false;
  int step = 0;  // Its variable, whose number is the loop's own, or the constant 0.
};

// A stage that is not inlined.
struct PlacedStage {
  const StageState* stage = nullptr;
  const PlacedStage* host = nullptr;
  int host_loop = -1;
  bool is_shared = false;
  std::vector<int> loops;    // From the outermost.
  std::set<int> outer;       // The loops around them.
  std::vector<int> guards;   // The conditions that a step is not past a tail.
  std::vector<int> element;  // The subscripts of what a step computes.
  TermList values;           // What it folds, or else stores.
  std::vector<int> buffers;  // For each output.
};

struct Placement {
  // The loops whose variables are in a term.
  std::set<int> loops_in(int term) const;

  TermPool pool;
  std::vector<Loop> loops;
  std::vector<StageBuffer> buffers;
  std::deque<PlacedStage> stages;  // Each before those that it reads.
};

// `tensors` are the function's arguments, and `strides` theirs, if they are not dense. It sets the
// axes' ranges.
Placement place(const ScheduleState& schedule, const Tensors& tensors,
                const std::vector<Shape>& strides);

}  // namespace shardwright::internal::te
