// What an op's declaration tells the passes. A pass never compares an op's name: it asks
// `op.is(...)` with one of the values below, so a new op joins a pass by declaring one.
//
//   op("Narrow").traits(kFree).moves(Movement::kSlice).batches(Batching::kAlongAxis)
//
// Where a value's comment names attributes, a pass may read them, so the op must have them.
#pragma once

#include <cstdint>

namespace shardwright::internal {

// Properties that an op may have any number of.
enum Trait : uint32_t {
  // Structure.
  kSource = 1U << 0,    // An input, a variable or a constant, named by attribute "name".
  kFree = 1U << 1,      // A view or a constant: repeated where it is needed, never stored.
  kList = 1U << 2,      // Its outputs are a list, even when there is just one.
  kDetached = 1U << 3,  // No gradient flows through it.
  kRandom = 1U << 4,    // Its result depends on its node's random key.

  // Precision.
  kMatrix = 1U << 5,  // It takes and gives bfloat16 under mixed precision.
  kWide = 1U << 6,    // Its result stays float32 under mixed precision.
  kCasts = 1U << 7,   // It converts its input to the type "dtype".
  // It does no arithmetic on floats, so 16-bit inputs are not widened for it.
  kTakesHalves = 1U << 8,

  // Sharding.
  kContraction = 1U << 9,  // In the forward pass, a partial result is reduced at once.
  // It reads or writes a table by the ids in input 1, so each shard must be one contiguous block.
  kLookup = 1U << 10,
  kWrapsIds = 1U << 11,  // A negative id counts from the end of the table.
  // It sums products of its two inputs, as a matmul or a convolution does, and a library runs it.
  kBilinear = 1U << 12,
  kTransfers = 1U << 13,  // It stands for a collective, a send or a receive.

  // Elements.
  // Its result has all the elements of its input and no others, though perhaps reordered,
  // broadcast or converted.
  kSameElements = 1U << 14,
  kKeepsOrder = 1U << 15,  // It changes only the shape, so elements keep their row-major order.

  // Layers.
  // Each of its first two inputs is a weight or an activation. A third, if trained, is a bias.
  kTakesWeights = 1U << 16,
  kNormalizes = 1U << 17,  // A norm layer, whose inputs after the first are scales or statistics.
  // It zeroes each element with probability "p", and divides the others by 1 - p.
  kDropsOut = 1U << 18,
  kConvolves = 1U << 19,  // It has the attributes that core/ops/convolution_sizes.h describes.
  // The one attention op, whose inputs and attributes core/ops/attention_spec.h describes.
  kFusedAttention = 1U << 20,
  kFusedAttentionGrad = 1U << 21,  // Its backward pass, with the same first inputs and attributes.
  // A loss whose gradient is best computed with it in the forward pass, so that its large input
  // need not be saved for the backward pass.
  kFusesWithGradient = 1U << 22,
  kUserDefined = 1U << 23,  // A user's op whose expansion has not been chosen yet.
  // Any of its optional inputs may be left out; see kSkippedInputsAttr in core/op/catalog.h.
  kSkipsInputs = 1U << 24,
};

// What an op with no inputs gives.
enum class SourceKind : uint8_t {
  kNone,
  kInput,           // An array that is fed in each step.
  kParameter,       // A weight, with the attribute "trainable".
  kOptimizerState,  // What an optimizer holds for a weight from step to step.
  kBuffer,          // A variable that has no gradient.
  kConstant,        // A fixed array, which is in Ir::arrays.
  kFill,            // The number "value" in every element.
  kIota,            // 0, 1, 2 and so on.
};

// How an op that only moves, repeats or pads elements places them.
enum class Movement : uint8_t {
  kNone,
  kIdentity,
  kReshape,    // To "shape".
  kTranspose,  // By "order".
  kBroadcast,  // To "shape".
  kFlip,       // Along "axes".
  kSlice,      // It takes "length" elements along "axis", from "start" on and "step" apart.
  kPad,        // The inverse of a slice: it puts them among "size" places.
  kConcat,     // It joins its inputs along "axis".
  kComposed,   // It decomposes into other ops, mostly the above.
};

// What an op computes, for the analyses that bound values. A binary op with only one input is the
// scalar form, whose second operand is the number "other".
enum class Arithmetic : uint8_t {
  kNone,  // Nothing that the analyses follow.
  kAdd,
  kSubtract,
  kSubtractFrom,  // The second operand minus the first.
  kMultiply,
  kDivide,
  kFloorDivide,
  kFloorMod,
  kMaximum,
  kMinimum,
  kLess,
  kGreater,
  kOr,          // On bools, whether either operand is true.
  kSelect,      // Its inputs are (condition, if true, if false).
  kClip,        // Its inputs are (x, min, max), or x alone with the optional numbers "min", "max".
  kWrapIndex,   // An index into "size" elements counted from 0, or -1 if it is outside.
  kArgExtreme,  // The place of one element among those that it reduces.
  kRunningSum,  // Along "axis", with the flags "exclusive" and "reverse".
  kSoftmax,     // Along "axis".
};

// How an op uses the ids in input 1 along "axis". With no such attribute its table is flattened.
enum class IndexedAccess : uint8_t {
  kNone,
  kGatherSlices,     // Its inputs are (table, ids), and each id names a slice.
  kGatherElements,   // As kGatherSlices, but each id names one element.
  kScatterSlices,    // Its inputs are (table, ids, source), and each id names a slice.
  kScatterElements,  // As kScatterSlices, but each id names one element.
  kSumRows,          // It adds (rows, ids) into a table of zeros, as a gather's gradient does.
};

// The op's batching rule, by which core/passes/batch/vmap.h gives it one more leading dimension.
enum class Batching : uint8_t {
  kByParts,  // It has no rule of its own. A composite is batched through its parts.
  kElementwise,
  kReshape,
  kBroadcast,
  kTranspose,
  kMatmul,        // NumPy's matmul, with "transpose_a" and "transpose_b".
  kEquation,      // A contraction of two inputs by "equation".
  kGather,        // It gathers slices along "axis".
  kLoss,          // It reduces by "reduction", and a mean leaves out any "ignore_index".
  kAlongAxis,     // It works along "axis", and treats all other dimensions alike.
  kAlongAxes,     // It works along "axes", where an empty list means all.
  kLastDims,      // It works on the last dimensions of input 0. The other inputs are weights.
  kBatchInFirst,  // Input 0 and the results begin with a batch. The other inputs are weights.
};

// How a linear layer, x W, stores the weight that is its input 1.
enum class WeightLayout : uint8_t {
  kNone,  // The node is no linear layer.
  kInputsByOutputs,
  kOutputsByInputs,
};

}  // namespace shardwright::internal
