// The table of library calls: launches that a vendor's library or a handwritten kernel runs, as
// opposed to generated code. One entry holds all that the planner knows of a call. Needs no device.
//
// A call named "foo" takes four files, which the build finds by itself (see kernels/table.h):
//
//   core/ops/...             op("Foo").stated(types, rule).calls("foo")
//   kernels/library/foo.cc   LibraryCallEntry foo_call() { return {.kind = CallKind("foo"), ...}; }
//   kernels/cpu/foo.cc       CpuKernelEntry cpu_foo() {...}, see kernels/cpu/library.h
//   kernels/cuda/foo.cc      VendorEntry vendor_foo() {...}, see kernels/cuda/kernels.h; or CUDA
//                            text of our own, see kernels/cuda/handwritten/handwritten.h
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/device/call.h"
#include "core/device/target.h"
#include "core/graph/ir.h"
#include "core/op/registry.h"
#include "kernels/call_cost.h"
#include "kernels/slow_node.h"

namespace shardwright::internal {

class CallLoop;

namespace fuse {
class Emitter;
}  // namespace fuse

// What becomes of a node that has an empty input, as one rank's shard may be.
enum class EmptyInput : uint8_t { kPureExpansion, kGivesZeros, kIsPassedOn };

// Only `kind` and `has_operands` are required.
struct LibraryCallEntry {
  CallKind kind;
  // What `shardwright libraries` lists and users choose expansions from. It also has the probe,
  // which says whether the call applies on a target. With no library's name, nothing is listed.
  LibraryListing listing = {};

  // How a node becomes the call.

  // False where an option has turned the call off. The node then takes its fallback.
  bool (*is_enabled)(const Target& target) = nullptr;
  // The slow path of a node that the probe refuses. Its reason is added to `why`.
  SlowNode (*slow_path)(const Call& refused) = nullptr;
  EmptyInput empty_input = EmptyInput::kPureExpansion;
  // For the ops that name this call. `call` has the node's attributes, and views with any strides.
  // The function emits the call with whatever copies its kernels need, and returns where each
  // result lies. By default the inputs are made dense.
  std::vector<View> (*fit)(Call call, fuse::Emitter& emitter) = nullptr;
  // Like `fit`, for a node that the probe refuses or an option turns off. It emits other calls, and
  // so takes the place of the pure expansion.
  std::vector<View> (*fit_fallback)(Call call, fuse::Emitter& emitter) = nullptr;
  // For a call that is recognised in the body of any op. `generated` is the node as a generated
  // call with one output and no empty operand. True if the function has emitted calls in its place.
  bool (*match_body)(const Node& node, const Call& generated, fuse::Emitter& emitter) = nullptr;
  int64_t (*workspace_bytes)(const Call& call, const Target& target) = nullptr;

  // For a call that has no kernel, but is a loop over other calls; see kernels/call_loop.h. The
  // first adds the loop's launches, and the second counts them.
  void (*loop)(CallLoop& loop) = nullptr;
  int64_t (*loop_launches)(const Call& call) = nullptr;

  // What fusion and the runtime may do with it.

  // Whether the attribute "accumulate" may be set, so that the call adds to its output.
  bool (*can_accumulate)(const Call& call) = nullptr;
  // Whether its outputs may have any strides, so long as the last is 1. Its operands may then be
  // moved to rows of a wider buffer, wherever `has_operands` still holds.
  bool writes_strided_outputs = false;
  // False if a launch does more than to queue work, so that a CUDA graph may not capture it.
  bool can_be_recorded = true;

  // The plan's check, which is given calls that may be malformed in any way.

  // Whether the operands and attributes are those that the kernels rely on.
  bool (*has_operands)(const Call& call, const Target& target) = nullptr;
  // Whether the target's kernel takes the element types. Asked only if `has_operands` holds.
  bool (*has_types)(const Call& call, const Target& target) = nullptr;

  // Its cost. By default it has no FLOPs, and takes the time to move its operands once.

  int64_t (*matrix_flops)(const Call& call) = nullptr;
  // For a call that may leave part of its output untouched.
  int64_t (*most_bytes_written)(const Call& call) = nullptr;
  double (*seconds)(const Call& call, const KernelTimes& times) = nullptr;
};

// In the order of their files' names.
const std::vector<LibraryCallEntry>& library_calls();

// Null for a generated call or a transfer, which have no entry.
const LibraryCallEntry* entry_of(const Call& call);
// The entry that the op names with `calls`, or null if it names none.
const LibraryCallEntry* entry_of(const Op& op);

// The kind of that name. An unknown one is a ValueError.
CallKind call_kind_named(std::string_view name);

// Whether a CUDA graph may capture a launch of the call.
bool can_be_recorded(const Call& call);

// These help an entry's `has_operands`.

template <typename T>
bool has_attr(const Call& call, std::string_view name) {
  const auto found = call.attrs.find(name);
  return found != call.attrs.end() && std::holds_alternative<T>(found->second);
}

// Whether the call has just these operands, each given by its number of dimensions.
bool has_dimensions(const Call& call, std::initializer_list<size_t> inputs,
                    std::initializer_list<size_t> outputs);

// float32 or float64.
bool is_wide_float(DType dtype);

}  // namespace shardwright::internal
