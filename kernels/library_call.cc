#include "kernels/library_call.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "core/op/op.h"
#include "kernels/table.h"

namespace shardwright::internal {
namespace {

// Any program that plans calls the functions below, so the linker keeps this initialiser.
const bool kCallsAreListed = list_library_calls([] {
  std::vector<LibraryListing> listings;
  for (const LibraryCallEntry& entry : library_calls()) {
    if (!entry.listing.library.empty()) listings.push_back(entry.listing);
  }
  return listings;
});

const LibraryCallEntry& entry_named(std::string_view name) {
  for (const LibraryCallEntry& entry : library_calls()) {
    if (entry.kind.name() == name) return entry;
  }
  throw ValueError(fmt::format("there is no library call \"{}\"", name));
}

}  // namespace

const LibraryCallEntry* entry_of(const Call& call) {
  return call.kind == CallKind::kGenerated ? nullptr : find_entry(library_calls(), call.kind);
}

const LibraryCallEntry* entry_of(const Op& op) {
  return op.library_call.empty() ? nullptr : &entry_named(op.library_call);
}

CallKind call_kind_named(std::string_view name) {
  for (const CallKind kind : {CallKind::kGenerated, CallKind::kTransfer}) {
    if (kind.name() == name) return kind;
  }
  return entry_named(name).kind;
}

bool can_be_recorded(const Call& call) {
  const LibraryCallEntry* entry = entry_of(call);
  if (entry == nullptr) return true;
  // A graph takes memory for each launch. A loop is only long if its launches are large, and then
  // a graph would save little.
  constexpr int64_t kMostRecordedLaunches = 64;
  return entry->can_be_recorded &&
         (entry->loop == nullptr || entry->loop_launches(call) <= kMostRecordedLaunches);
}

bool has_dimensions(const Call& call, std::initializer_list<size_t> inputs,
                    std::initializer_list<size_t> outputs) {
  const auto has_ndim = [](const View& view, size_t ndim) { return view.shape.size() == ndim; };
  return std::ranges::equal(call.inputs, inputs, has_ndim) &&
         std::ranges::equal(call.outputs, outputs, has_ndim);
}

bool is_wide_float(DType dtype) { return is_float(dtype) && !is_half(dtype); }

}  // namespace shardwright::internal
