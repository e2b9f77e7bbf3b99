#include "runtime/exec/arena.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

bool wants_separate_buffers() {
  const char* given = std::getenv("SHARDWRIGHT_SEPARATE_BUFFERS");
  const std::string_view value = given == nullptr ? "" : given;
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw ValueError(
      fmt::format("SHARDWRIGHT_SEPARATE_BUFFERS must be 0 or 1, not \"{:.40}\"", value));
}

// The bytes of each buffer that the rank's calls and ports reach. The plan's sizes are rounded up.
std::vector<int64_t> bytes_in_use(const PlanData& plan, int rank) {
  const Program& program = plan.program_of(rank);
  std::vector<int64_t> sizes(program.buffers.size());
  const auto use = [&](int buffer, int64_t end) { sizes[buffer] = std::max(sizes[buffer], end); };
  for (size_t id = 0; id < program.calls.size(); ++id) {
    const Call& call = program.calls[id];
    for (const View& view : call.inputs) use(view.buffer, reach(view));
    for (const View& view : call.outputs) use(view.buffer, reach(view));
    if (program.workspaces[id] >= 0) use(program.workspaces[id], call.workspace_bytes);
  }
  const std::vector<Port>& ports = plan.stage_of(rank).ports;
  for (size_t p = 0; p < ports.size(); ++p) {
    const int buffer = program.port_buffers[p];
    for (int t = 0; t < program.buffers[buffer].slots; ++t) {
      const int64_t count =
          element_count(local_shape(ports[p].layout, {rank % plan.stage_ranks, t}));
      if (count > 0)
        use(buffer, (program.placement_of(p).of(count - 1) + 1) * size_of(ports[p].dtype));
    }
  }
  return sizes;
}

}  // namespace

Arena::Arena(const PlanData& plan, int rank, Device& device,
             const std::map<int, std::byte*>& borrowed)
    : slots_(plan.program_of(rank).buffers.size()) {
  for (const auto& [buffer, address] : borrowed) slots_[buffer] = {address};
  if (wants_separate_buffers()) {
    allocate_apart(plan, rank, device);
  } else {
    allocate_together(plan.program_of(rank), device);
  }
}

// A parameter shares its memory with nothing, so the arena closes up where a borrowed one would be.
void Arena::allocate_together(const Program& program, Device& device) {
  std::map<int64_t, int64_t> gaps = {{0, 0}};  // Maps a gap's end to the bytes of all gaps so far.
  for (size_t b = 0; b < slots_.size(); ++b) {
    const Allocation& buffer = program.buffers[b];
    if (!slots_[b].empty()) gaps[buffer.offset + buffer.bytes] += buffer.bytes;
  }
  int64_t saved = 0;
  for (auto& [end, bytes] : gaps) bytes = saved += bytes;
  allocations_.push_back(device.allocate(std::max(program.arena_bytes - saved, kBufferAlignment)));
  for (size_t b = 0; b < slots_.size(); ++b) {
    if (!slots_[b].empty()) continue;
    const Allocation& buffer = program.buffers[b];
    const int64_t closed = std::prev(gaps.upper_bound(buffer.offset))->second;
    for (int slot = 0; slot < buffer.slots; ++slot)
      slots_[b].push_back(allocations_[0]->data() + (offset_of(buffer, slot) - closed));
  }
}

// A call that works in place names one buffer twice, so no value passes between two buffers by
// their sharing an address.
void Arena::allocate_apart(const PlanData& plan, int rank, Device& device) {
  const auto allocate = [&](int64_t bytes) {
    return allocations_.emplace_back(device.allocate(bytes))->data();
  };
  std::byte* const for_the_empty = allocate(1);
  const Program& program = plan.program_of(rank);
  const std::vector<int64_t> sizes = bytes_in_use(plan, rank);
  for (size_t b = 0; b < slots_.size(); ++b) {
    if (!slots_[b].empty()) continue;
    for (int slot = 0; slot < program.buffers[b].slots; ++slot)
      slots_[b].push_back(sizes[b] == 0 ? for_the_empty : allocate(sizes[b]));
  }
}

}  // namespace shardwright::internal
