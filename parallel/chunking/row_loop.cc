#include "parallel/chunking/row_loop.h"

#include <algorithm>
#include <utility>

#include "core/base/promotion.h"
#include "kernels/library/skip.h"
#include "parallel/chunking/ignored_rows.h"
#include "parallel/chunking/splice.h"

namespace shardwright::internal {
namespace {

// Gives the innermost of the row dimensions all the rows of a chunk, and the others a size of 1.
void set_rows(std::vector<DimLayout>& dims, const std::vector<int>& rows, int64_t count) {
  for (const int dim : rows) dims[dim] = {Factor{dim == rows.back() ? count : 1, {}}};
}

Call zero_fill(const View& view, const std::string& name) {
  Call call{.name = name, .outputs = {view}};
  call.outputs[0].shape = call.body.extents = {element_count(view.shape)};
  call.outputs[0].strides = {1};
  call.body.terms = {{.code = Code::kIndex}, {.code = Code::kConstant, .type = widen(view.dtype)}};
  if (is_half(view.dtype)) call.body.terms.push_back({Code::kCast, view.dtype, {1}});
  call.body.stores = {{{0}, static_cast<int>(call.body.terms.size()) - 1}};
  return call;
}

class LoopExpander {
 public:
  LoopExpander(const SpmdNode& node, Holder holder, ArgumentTable& arguments, const Target& target,
               CallList& list)
      : node_(node.node),
        loop_(*node.loop),
        holder_(holder),
        arguments_(arguments),
        target_(target),
        list_(list) {}

  void run(const Call& call) {
    place_operands(call);
    std::optional<RowSorter> sorter;
    if (loop_.ignored >= 0 && rows_ > loop_.chunk_rows &&
        element_count(call.inputs[loop_.ignored].shape) == rows_) {
      sort_rows(sorter.emplace(node_.origin, rows_, loop_.chunk_rows, target_, list_));
    }
    for (int64_t chunk = 0; chunk < loop_.chunks; ++chunk) {
      const auto first = std::ssize(list_.calls);
      add_chunk(chunk);
      // The first chunk always runs, since it starts the sums.
      if (!sorter || chunk == 0) continue;
      const int64_t launches =
          std::count_if(list_.calls.begin() + first, list_.calls.end(),
                        [](const Call& each) { return each.kind != CallKind::kTransfer; });
      Call skip = Skip{chunk * loop_.chunk_rows, launches}.to_call(sorter->wanted_count());
      skip.name = node_.origin.name;
      list_.calls.insert(list_.calls.begin() + first, std::move(skip));
    }
    if (sorter) sorter->restore_order();
  }

 private:
  // The body's calls for one size of chunk.
  struct FusedBody {
    CallList list;
    std::map<int, int> operands;  // The body's values, by their buffers in `list`.
  };

  int64_t pitch_of(int value) const {
    return elements_in_row(local_shape(loop_.body.values[value].layout, holder_),
                           loop_.row_dims[value]);
  }

  RowTensor rows_of(int value) const {
    return {places_.at(value), loop_.body.values[value].dtype, pitch_of(value)};
  }

  void place_operands(const Call& call) {
    for (size_t k = 0; k < loop_.inputs.size(); ++k)
      places_[loop_.inputs[k]] = {call.inputs[k].buffer, call.inputs[k].offset};
    for (size_t k = 0; k < loop_.outputs.size(); ++k) {
      const RowLoop::Output& output = loop_.outputs[k];
      const View& view = output.carried < 0 ? call.outputs[k] : call.inputs[output.carried];
      places_[output.value] = {view.buffer, view.offset};
      if (output.accumulate >= 0)
        places_[loop_.body.nodes[output.accumulate].node.inputs[0]] = places_[output.value];
    }
    const auto value = std::ranges::find_if_not(loop_.row_dims, &RowDims::empty);
    const TensorLayout& layout = loop_.body.values[value - loop_.row_dims.begin()].layout;
    for (const int dim : *value) rows_ *= local_extent(layout.dims[dim], holder_);
  }

  // The chunks then read and write sorted copies of the operands that have rows.
  void sort_rows(RowSorter& sorter) {
    const auto has_rows = [&](int value) {
      return !loop_.row_dims[value].empty() && pitch_of(value) > 0;
    };
    const int ignored = loop_.inputs[loop_.ignored];
    sorter.find_order(places_.at(ignored));
    for (const int input : loop_.inputs) {
      if (input != ignored && has_rows(input)) places_[input] = sorter.sorted(rows_of(input));
    }
    for (const RowLoop::Output& output : loop_.outputs) {
      if (has_rows(output.value)) places_[output.value] = sorter.to_restore(rows_of(output.value));
    }
  }

  FusedBody fuse_body(int64_t rows, bool is_first) const {
    SpmdGraph body = loop_.body;
    TaskGraph tasks{.stored = std::vector<bool>(body.values.size())};
    for (size_t value = 0; value < body.values.size(); ++value) {
      set_rows(body.values[value].layout.dims, loop_.row_dims[value], rows);
      tasks.stored[value] = body.values[value].node < 0;
    }
    std::vector<int> nodes;
    for (int n = 0; n < std::ssize(body.nodes); ++n) {
      set_rows(body.nodes[n].sharding, loop_.row_indices[n], rows);
      nodes.push_back(n);
    }
    for (const RowLoop::Output& output : loop_.outputs) {
      if (output.accumulate >= 0 && (!is_first || output.carried >= 0)) continue;
      tasks.stored[output.value] = true;
      std::erase(nodes, output.accumulate);
    }
    LocalTask local = localise(body, tasks, nodes, holder_, arguments_);
    return {expand_and_fuse(std::move(local.graph), local.outputs, target_),
            std::move(local.shared)};
  }

  const FusedBody& fused_body(int64_t rows, bool is_first) {
    const auto [entry, is_new] = bodies_.try_emplace({rows, is_first});
    if (is_new) entry->second = fuse_body(rows, is_first);
    return entry->second;
  }

  void add_chunk(int64_t chunk) {
    const int64_t begin = std::min(chunk * loop_.chunk_rows, rows_);
    const int64_t rows = std::min(loop_.chunk_rows, rows_ - begin);
    const FusedBody& body = fused_body(rows, chunk == 0);
    CallList part = body.list;
    if (rows == 0 && chunk > 0)
      std::erase_if(part.calls, [](const Call& call) { return call.kind != CallKind::kTransfer; });
    std::map<int, BufferPlace> places;
    for (const auto& [buffer, value] : body.operands) {
      places[buffer] = places_.at(value);
      if (!loop_.row_dims[value].empty()) places[buffer].offset += begin * pitch_of(value);
    }
    const std::vector<Call> calls = std::exchange(part.calls, {});
    for (const Call& call : calls) {
      if (call.kind == CallKind::kTransfer) {
        add_transfer(call, chunk, places, part);
      } else {
        part.calls.push_back(call);
      }
    }
    splice(part, std::move(places), list_);
  }

  // Gives a transfer the number and the size of its chunk's. The rows past the end of a short chunk
  // hold anything, and nothing reads what comes of them.
  void add_transfer(Call call, int64_t chunk, const std::map<int, BufferPlace>& operands,
                    CallList& part) const {
    const auto number = attr<int64_t>(call.attrs, "transfer");
    const Transfer& transfer = loop_.body.transfers[number];
    call.attrs["transfer"] = attr<int64_t>(node_.attrs, kFirstTransferAttr) +
                             chunk * std::ssize(loop_.body.transfers) + number;
    // A slice of one of the loop's operands is no place for that, and gets a copy.
    const auto whole_chunk = [&](const View& view, const TensorLayout& layout) {
      const TensorType type{view.dtype, local_shape(layout, holder_)};
      if (operands.contains(view.buffer) || view.offset != 0 || element_count(view.shape) == 0)
        return dense_view_at(add_buffer(part, type), type);
      if (part.buffers[view.buffer].bytes() < type.bytes()) part.buffers[view.buffer] = type;
      return dense_view(view.buffer, type);
    };
    const auto copy = [&](const View& from, const View& to, const View& rows) {
      const TensorType type{rows.dtype, {element_count(rows.shape)}};
      if (from.buffer == to.buffer || type.bytes() == 0) return;
      part.calls.push_back({.kind = CallKind::kCopy,
                            .name = call.name,
                            .inputs = {dense_view_at({from.buffer, from.offset}, type)},
                            .outputs = {dense_view_at({to.buffer, to.offset}, type)}});
    };
    const View input = std::exchange(call.inputs[0], whole_chunk(call.inputs[0], transfer.from));
    const View output = std::exchange(call.outputs[0], whole_chunk(call.outputs[0], transfer.to));
    if (element_count(input.shape) == 0 && element_count(call.inputs[0].shape) > 0)
      part.calls.push_back(zero_fill(call.inputs[0], call.name));
    copy(input, call.inputs[0], input);
    part.calls.push_back(call);
    copy(call.outputs[0], output, output);
  }

  const Node& node_;
  const RowLoop& loop_;
  Holder holder_;
  ArgumentTable& arguments_;
  const Target& target_;
  CallList& list_;
  int64_t rows_ = 1;                   // All of this holder's.
  std::map<int, BufferPlace> places_;  // Of the operands, by the body's values.
  std::map<std::pair<int64_t, bool>, FusedBody> bodies_;
};

}  // namespace

CallList expand_row_loops(CallList list, const SpmdGraph& spmd, Holder holder,
                          ArgumentTable& arguments, const Target& target) {
  const auto is_loop = [](const Call& call) {
    return call.kind == CallKind::kTransfer && call.attrs.contains(kLoopAttr);
  };
  if (std::ranges::none_of(list.calls, is_loop)) return list;
  std::vector<Call> calls = std::exchange(list.calls, {});
  for (Call& call : calls) {
    if (is_loop(call)) {
      const SpmdNode& node = spmd.nodes[attr<int64_t>(call.attrs, kLoopAttr)];
      LoopExpander(node, holder, arguments, target, list).run(call);
    } else {
      list.calls.push_back(std::move(call));
    }
  }
  return list;
}

}  // namespace shardwright::internal
