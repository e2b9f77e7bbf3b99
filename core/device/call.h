// One launch on a device, as data.
#pragma once

#include <memory>
#include <string>
#include <string_view>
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

// What a call does, as a name. The set is open: each library call declares its own kind and
// operands in kernels/library/. The kinds here are those that the planner's passes make or rewrite.
//
// Every kind but kTransfer and kNative is a device's to run. No output of such a call is empty, and
// only kGenerated may have an empty input.
class CallKind {
 public:
  // `name` is a string literal.
  constexpr explicit CallKind(const char* name) : name_(name) {}

  constexpr std::string_view name() const { return name_; }
  constexpr bool operator==(const CallKind&) const = default;

  // Runs `body`, with one view for each input and each store. It reads `arguments`.
  static const CallKind kGenerated;
  // Output 0 = input 0: one type, one shape, any strides.
  static const CallKind kCopy;
  // c[batch, m, n] = a[batch, m, k] b[batch, k, n], plus the optional input 2, bias[n] of c's type,
  // plus c itself if attribute "accumulate". c's last stride is 1; a and b have stride 1 on one of
  // their last two dimensions, and on the other a legal BLAS leading dimension, even where its
  // extent is 1. A batch stride of a or b may be 0. a and b have one type, which is c's too, except
  // that a 16-bit float (CUDA only) may give float32. When accumulating, c is not listed as an
  // input.
  static const CallKind kMatMul;
  // Input 0 goes to other ranks and output 0 comes from them; both are dense and may be empty.
  // Attribute "transfer" is its number in the plan.
  static const CallKind kTransfer;
  // A plug-in's expansion, on dense operands; see core/ops/custom.h for its attributes.
  static const CallKind kNative;

 private:
  std::string_view name_;
};

inline constexpr CallKind CallKind::kGenerated("generated");
inline constexpr CallKind CallKind::kCopy("copy");
inline constexpr CallKind CallKind::kMatMul("matmul");
inline constexpr CallKind CallKind::kTransfer("transfer");
inline constexpr CallKind CallKind::kNative("native");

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

// Whether the call has this attribute, and it is true. On a GPU, matmuls and attention take
// "deterministic": no algorithm is chosen by timing, and none uses atomics. Generated calls take
// "quick_math": a float32 exp(x) may be off by 2 + 1.2 |x| units in the last place and 1 / x by
// one, and both take subnormal numbers for 0. With "tf32", a matmul or a convolution may round its
// float32 operands to 10 bits of mantissa.
bool has_flag(const Call& call, std::string_view name);

// The bytes from the start of a view's buffer to the end of its last element.
int64_t reach(const View& view);

View dense_view(int buffer, const TensorType& type);

std::string describe(CallKind kind);
std::string describe(const Call& call);

}  // namespace shardwright::internal
