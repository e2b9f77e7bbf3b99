// One launch on a device, as data.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/base/types.h"
#include "core/expr/compute.h"

namespace shardwright::internal {

namespace codegen {
struct Nest;
}  // namespace codegen

// Elements of a buffer. Offset and strides count elements and are never negative. Every buffer
// starts on a multiple of kBufferAlignment bytes.
struct View {
  int buffer = 0;
  DType dtype = DType::kFloat32;
  int64_t offset = 0;
  Shape shape;
  Shape strides;

  bool operator==(const View&) const = default;
};

constexpr int64_t kBufferAlignment = 256;

// Every kind but kTransfer and kNative is a device's to run. No output of such a call is empty, and
// only kGenerated may have an empty input.
enum class CallKind : uint8_t {
  // `body`, with one view for each input and each store. It reads `arguments`.
  kGenerated,
  // Output 0 = input 0: one type, one shape, any strides.
  kCopy,
  // c[batch, m, n] = a[batch, m, k] b[batch, k, n], plus the optional input 2, bias[n] of c's type,
  // plus c itself if attribute "accumulate". c's last stride is 1; a and b have stride 1 on one of
  // their last two dimensions, and on the other a legal BLAS leading dimension, even where its
  // extent is 1. A batch stride of a or b may be 0. a and b have one type, which is c's too, except
  // that a 16-bit float (CUDA only) may give float32. When accumulating, c is not listed as an
  // input.
  kMatMul,
  // (q[b, s, h, d], k[b, t, kv, d], v[b, t, kv, d]) -> (o[b, s, h, d], lse[b, h, s]), with
  // attributes "scale" (double) and "causal" (bool, s == t). Head i uses key head i / (h / kv).
  // Last strides are 1. lse is dense, and float32 unless the rest is float64. A causal one may have
  // one more input, the last, which is dense and hides keys. On a CPU it is each query's first key,
  // int64 [b, s]. On a GPU it is added to the scores, and is [b, s, 1, t] of q's type.
  kAttention,
  // (q, k, v, o, lse, do) -> (dq, dk, dv), likewise.
  kAttentionGrad,
  // (ids[n], rows[n, width]) -> table[height, width], all dense. Row i is added to table row
  // ids[i] - argument 0, in the order of i, and skipped if that is outside the table. The table is
  // first zeroed, unless attribute "accumulate". ids are int32 or int64. rows has the table's type,
  // float32 or float64, or is bfloat16 for a float32 table. With attribute "largest", each element
  // is instead the largest that it is given, or minus infinity. A GPU adds long runs in pieces.
  kScatterAdd,
  // Input 0 goes to other ranks and output 0 comes from them; both are dense and may be empty.
  // Attribute "transfer" is its number in the plan.
  kTransfer,
  // Attribute "routine", on dense float32 or float64 [batch, columns, rows], which LAPACK takes as
  // it lies, and int32 pivots [batch, n] that count from 1. "potrf": a -> its lower factor.
  // "getrf": a -> (lu, pivots). "getrs": (b, lu, pivots) -> x. "getri", on a CPU: (lu, pivots) ->
  // the inverse. A matrix that has no such result is an Error.
  kLapack,
  // A plug-in's expansion, on dense operands; see core/ops/custom.h for its attributes.
  kNative,
  // Two of a convolution's three tensors -> the other; core/ops/convolution_sizes.h has its
  // attributes. All
  // are dense and of one type, which is a 16-bit float only on a GPU.
  kConvolve,
};

struct Call {
  CallKind kind = CallKind::kGenerated;
  std::string name;  // For people: the names of the nodes that it computes.
  Attrs attrs;
  std::vector<View> inputs;
  std::vector<View> outputs;
  Compute body;
  // For each launch argument, its number in the table of whoever launches the call.
  std::vector<int> arguments;
  // Scratch memory for the length of the call.
  int64_t workspace_bytes = 0;
  // In place of `body`: the launches that a user has scheduled. No plan holds such a call.
  std::shared_ptr<const std::vector<codegen::Nest>> nests;

  bool operator==(const Call&) const = default;
};

// Whether the call has this attribute, and it is true. On a GPU, products and attention take
// "deterministic": no algorithm is chosen by timing, and none uses atomics. Generated calls take
// "quick_math": a float32 exp(x) may be off by 2 + 1.2 |x| units in the last place and 1 / x by
// one, and both take subnormal numbers for 0.
bool has_flag(const Call& call, std::string_view name);

// Whether attention, or its gradient, has the input that hides keys.
inline bool hides_keys(const Call& call) {
  return call.inputs.size() == (call.kind == CallKind::kAttention ? 4 : 7);
}

// The bytes that a call must read and write, each element counted once.
int64_t memory_bytes(const Call& call);

// The FLOPs in a call's matrix products. Causal attention counts as half.
int64_t matrix_flops(const Call& call);

// The bytes from the start of a view's buffer to the end of its last element.
int64_t reach(const View& view);

View dense_view(int buffer, const TensorType& type);

std::string describe(CallKind kind);
std::string describe(const Call& call);

}  // namespace shardwright::internal
