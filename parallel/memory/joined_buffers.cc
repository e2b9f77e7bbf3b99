#include "parallel/memory/joined_buffers.h"

#include <algorithm>

#include "kernels/fuse/call_memo.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal {
namespace {

// Vector loads and tensor cores want every row to begin at a multiple of this many bytes.
constexpr int64_t kJoinedRowAlignment = 16;

// The elements in a row of a matrix or a vector that is dense in either order, or 0 for any other.
int64_t dense_row_width(const View& view) {
  if (view.offset != 0) return 0;
  if (view.shape.size() == 1) return view.strides[0] == 1 ? view.shape[0] : 0;
  if (view.strides[2] == 1 && view.strides[1] == view.shape[2]) return view.shape[2];
  return view.strides[1] == 1 && view.strides[2] == view.shape[1] ? view.shape[1] : 0;
}

// Whether each part has the first one's buffer and strides, and begins `step` after the last.
template <typename Step>
bool are_in_sequence(const std::vector<View>& parts, const Step& step) {
  const auto is_apart = [&](const View& a, const View& b) {
    const int skipped = a.shape.size() > 1 ? 1 : 0;  // A batch of one has any stride.
    return a.buffer != b.buffer || b.offset != a.offset + step(a) ||
           !std::equal(a.strides.begin() + skipped, a.strides.end(), b.strides.begin() + skipped);
  };
  return std::ranges::adjacent_find(parts, is_apart) == parts.end();
}

}  // namespace

JoinedBuffers::JoinedBuffers(const Stage& stage, const Target& target, bool borrows_parameters,
                             Program& program)
    : target_(target), program_(program), facts_(program.buffers.size()) {
  for (int task = 0; task < std::ssize(program.tasks); ++task) {
    for (const Instruction& instruction : program.tasks[task].instructions) {
      fuse::for_each_view(program.calls[instruction.call], [&](const View& view) {
        Facts& facts = facts_[view.buffer];
        if (facts.term.first_task < 0) facts.term.first_task = task;
        facts.term.last_task = task;
        facts.term.per_micro_batch = program.buffers[view.buffer].per_micro_batch;
        facts.bytes = std::max(facts.bytes, reach(view));
        if (facts.calls.empty() || facts.calls.back() != instruction.call)
          facts.calls.push_back(instruction.call);
      });
    }
  }
  for (size_t p = 0; p < stage.ports.size(); ++p) {
    Facts& facts = facts_[program.port_buffers[p]];
    const PortKind kind = stage.ports[p].kind;
    facts.term.port = kind;
    facts.is_movable &= kind == PortKind::kWeightCache || kind == PortKind::kGradient ||
                        (kind == PortKind::kParameter && !borrows_parameters);
  }
}

std::optional<int64_t> JoinedBuffers::place_of(const View& view) const {
  const auto found = relocations_.find(view.buffer);
  if (found == relocations_.end()) return std::nullopt;
  return found->second.placement.of(view.offset);
}

int JoinedBuffers::add_buffer(int64_t bytes, const BufferTerm& term) {
  program_.buffers.push_back(
      {.bytes = (bytes + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment,
       .per_micro_batch = term.per_micro_batch});
  facts_.push_back({.term = term, .bytes = bytes});
  return static_cast<int>(facts_.size()) - 1;
}

View JoinedBuffers::add_temporary(const View& like, int task, bool per_micro_batch) {
  const TensorType type{like.dtype, like.shape};
  return dense_view(add_buffer(type.bytes(), {std::nullopt, task, task, per_micro_batch}), type);
}

std::optional<std::vector<View>> JoinedBuffers::moved(std::vector<View> parts) const {
  for (View& part : parts) {
    std::optional<View> view = relocated(part, relocations_);
    if (!view) return std::nullopt;
    part = std::move(*view);
  }
  return parts;
}

// Whether each part is a dense matrix in a buffer of its own, which can move and has not.
bool JoinedBuffers::are_free(const std::vector<View>& parts) const {
  return std::ranges::all_of(parts, [&](const View& part) {
    const Facts& facts = facts_[part.buffer];
    const int64_t row_bytes = dense_row_width(part) * size_of(part.dtype);
    return facts.is_movable && facts.term == term_of(parts[0].buffer) && row_bytes > 0 &&
           row_bytes % kJoinedRowAlignment == 0 && !relocations_.contains(part.buffer) &&
           std::ranges::count(parts, part.buffer, &View::buffer) == 1;
  });
}

bool JoinedBuffers::place(const std::vector<View>& parts, bool side_by_side) {
  const DType dtype = parts[0].dtype;
  int64_t pitch = 0;
  for (const View& part : parts) pitch += dense_row_width(part);
  const auto joined = static_cast<int>(facts_.size());
  int64_t offset = 0;
  int64_t elements = 0;
  for (const View& part : parts) {
    // A buffer has more rows than this view if another micro-batch is larger.
    const int64_t size = facts_[part.buffer].bytes / size_of(dtype);
    const int64_t width = side_by_side ? dense_row_width(part) : 0;
    const Placement placement{offset, width, side_by_side ? pitch : 0};
    relocations_[part.buffer] = {joined, dtype, placement};
    pending_.push_back(part.buffer);
    offset += side_by_side ? width : size;
    elements = std::max(elements, placement.of(size - 1) + 1);
  }
  add_buffer(elements * size_of(dtype), BufferTerm(term_of(parts[0].buffer)));
  return std::ranges::all_of(parts, [&](const View& part) {
    return std::ranges::all_of(calls_of(part.buffer), [&](int call) {
      return can_relocate(program_.calls[call], relocations_, target_);
    });
  });
}

bool JoinedBuffers::join_along(const std::vector<View>& parts, size_t dim) {
  const bool side_by_side = parts[0].shape.size() > 1 && parts[0].strides[dim] == 1;
  if (are_free(parts) && !place(parts, side_by_side)) return false;
  const auto views = moved(parts);
  return views && are_in_sequence(*views, [&](const View& view) {
           return view.shape[dim] * view.strides[dim];
         });
}

bool JoinedBuffers::join_as_batch(const std::vector<View>& parts) {
  if (are_free(parts) && !place(parts, /*side_by_side=*/false)) return false;
  const auto views = moved(parts);
  if (!views) return false;
  const int64_t step = (*views)[1].offset - (*views)[0].offset;
  return step > 0 && are_in_sequence(*views, [&](const View&) { return step; });
}

// A buffer that no call names takes no memory, so the new ones can stay.
void JoinedBuffers::roll_back() {
  for (int buffer : pending_) relocations_.erase(buffer);
  pending_.clear();
}

}  // namespace shardwright::internal
