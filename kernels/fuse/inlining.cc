// Producer inlining: puts a pointwise step's expression in the place of the loads that read its
// result. Unlike grouping, this may compute an element more than once.
#include <algorithm>
#include <map>

#include "kernels/fuse/builder.h"
#include "kernels/fuse/iteration_space.h"
#include "kernels/fuse/steps.h"
#include "kernels/fuse/views.h"

namespace shardwright::internal::fuse {
namespace {

// Operations for each element. A cheap step takes less time than a read from memory, and a trivial
// one may even be repeated under a broadcast.
constexpr int kCheap = 24;
constexpr int kTrivial = 2;
constexpr size_t kMostInlinedTerms = 128;

struct InliningCost {
  int operations = 0;
  bool slow = false;       // One of them takes many cycles.
  bool repeatable = true;  // It draws no random number, and looks nothing up.
};

InliningCost cost_of(const Compute& body) {
  InliningCost cost;
  for (const Term& term : body.terms) {
    switch (term.code) {
      case Code::kConstant:
      case Code::kIndex:
      case Code::kArgument:
        continue;
      case Code::kLoad:
        for (int subscript : term.args) cost.repeatable &= plain_index(body, subscript) >= 0;
        continue;
      case Code::kUniform:
      case Code::kNormal:
      case Code::kRandomWord:
        cost.repeatable = false;
        break;
      case Code::kExp:
      case Code::kLog:
      case Code::kSqrt:
      case Code::kTanh:
      case Code::kErf:
      case Code::kSin:
      case Code::kCos:
      case Code::kTan:
      case Code::kAtan:
      case Code::kLog1p:
      case Code::kExpm1:
      case Code::kAtan2:
      case Code::kFloorDiv:
      case Code::kFloorMod:
      case Code::kDiv:
      case Code::kMod:
      case Code::kPow:
        cost.slow = true;
        break;
      default:
        break;
    }
    ++cost.operations;
  }
  return cost;
}

// The indices at which `producer` writes the element at `address`, if none carries into the next.
std::optional<std::vector<Address>> locate(const Address& address, const Call& producer) {
  const Shape& extents = producer.body.extents;
  const Shape strides = dense_strides(extents);
  std::vector<Address> indices(extents.size());
  Shape largest(extents.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    largest[i] = indices[i].offset = address.offset / strides[i] % extents[i];
  }
  for (const AddressAxis& axis : address.axes) {
    size_t i = 0;
    while (strides[i] > axis.stride) ++i;
    const int64_t factor = axis.stride / strides[i];
    largest[i] += factor * (axis.extent - 1);
    if (axis.stride % strides[i] != 0 || largest[i] >= extents[i]) return std::nullopt;
    indices[i].axes.push_back({axis.term, axis.extent, factor});
  }
  return indices;
}

// Splits the reader's nest wherever one of the load's indices runs over several of the producer's.
void refine(Splits& splits, const Call& reader, const Term& load, const Call& producer) {
  const View& view = reader.inputs[load.integer];
  const Shape inner = dense_strides(reader.body.extents);
  const int64_t size = element_count(reader.body.extents);
  Splits finer = splits;
  for (size_t dim = 0; dim < load.args.size(); ++dim) {
    const int index = plain_index(reader.body, load.args[dim]);
    if (index < 0) continue;
    for (int64_t stride : dense_strides(producer.body.extents)) {
      const int64_t run = stride / view.strides[dim];
      if (stride % view.strides[dim] == 0 && view.shape[dim] % run == 0) {
        finer.insert(size / inner[index] / run);
      }
    }
  }
  if (extents_of(finer)) splits = std::move(finer);
}

// `producers` are by the buffer that they write.
Call inline_producers(const Call& reader, const std::map<int, const Call*>& producers) {
  Splits splits = splits_of(reader.body.extents);
  for (const Term& term : reader.body.terms) {
    if (term.code != Code::kLoad) continue;
    const auto found = producers.find(reader.inputs[term.integer].buffer);
    if (found != producers.end()) refine(splits, reader, term, *found->second);
  }
  CallBuilder builder(extents_of(splits).value_or(reader.body.extents));
  std::string name = reader.name;
  const auto supply = [&](const View& view, const Address& address) -> std::optional<int> {
    const auto found = producers.find(view.buffer);
    if (found == producers.end()) return std::nullopt;
    const Call& producer = *found->second;
    const auto indices = locate(address, producer);
    if (!indices) return std::nullopt;
    add_name(name, producer.name);
    return builder.import(producer, *indices).terms[producer.body.stores[0].value];
  };
  builder.append(reader, builder.spanning(reader.body.extents), supply);
  return coalesce(builder.finish(name));
}

// One load of a pointwise step's result.
struct ProducerUse {
  int producer;
  int reader;
  const Term& load;
  bool broadcast;  // The reader would compute each element more than once.
};

void inline_where(Steps& steps, const std::function<bool(const ProducerUse&)>& wanted) {
  std::vector<int> inlinable(steps.buffers.size(), -1);
  for (int reader = 0; reader < steps.list.size(); ++reader) {
    if (!steps.list[reader].generated()) continue;
    Call& call = steps.list[reader].call;
    std::map<int, const Call*> producers;
    for (const Term& term : call.body.terms) {
      if (term.code != Code::kLoad) continue;
      const View& view = call.inputs[term.integer];
      const int producer = inlinable[view.buffer];
      const bool broadcast = element_count(view.shape) < element_count(call.body.extents);
      if (producer >= 0 && wanted({producer, reader, term, broadcast})) {
        producers[view.buffer] = &steps.list[producer].call;
      }
    }
    if (!producers.empty()) call = inline_producers(call, producers);
    if (call.outputs.size() == 1 && is_contiguous(call.outputs[0]) && space_of(call).pointwise()) {
      inlinable[call.outputs[0].buffer] = reader;
    }
  }
}

// For each buffer: it is written to memory whatever fusion does.
std::vector<bool> stored_anyway(const Steps& steps) {
  std::vector<bool> stored = steps.live_out;
  for (const Step& step : steps.list) {
    if (step.generated()) continue;
    for (const View& view : step.call.inputs) stored[view.buffer] = true;
  }
  return stored;
}

int64_t bytes_of(const View& view) { return element_count(view.shape) * size_of(view.dtype); }

// A mask is smaller than what it is computed from, so `repeat_cheap_steps` would store it. But a
// reader that loads those operands anyway, as a norm's gradient does, gets it for nothing.
void repeat_masks(Steps& steps) {
  const auto gives_mask = [](const Step& step) {
    return step.generated() && step.call.outputs.size() == 1 &&
           step.call.outputs[0].dtype == DType::kBool;
  };
  if (std::ranges::none_of(steps.list, gives_mask)) return;
  const std::vector<int> reads = read_counts(steps);
  const std::vector<int> calls_before = library_calls_before(steps);
  inline_where(steps, [&](const ProducerUse& use) {
    if (use.broadcast || !gives_mask(steps.list[use.producer])) return false;
    const Call& producer = steps.list[use.producer].call;
    const std::vector<View>& loaded = steps.list[use.reader].call.inputs;
    const InliningCost cost = cost_of(producer.body);
    const auto is_free = [&](const View& view) {
      return 2 * bytes_of(view) <= bytes_of(producer.outputs[0]) ||
             std::ranges::find(loaded, view.buffer, &View::buffer) != loaded.end();
    };
    // The parts of a mask such as `(x > 0) & (x < 6)` first become one step, which loads x.
    const bool is_part = gives_mask(steps.list[use.reader]) &&
                         reads[producer.outputs[0].buffer] == 1 &&
                         !steps.live_out[producer.outputs[0].buffer] &&
                         calls_before[use.producer] == calls_before[use.reader];
    return cost.repeatable && !cost.slow && cost.operations <= kCheap &&
           (is_part || std::ranges::all_of(producer.inputs, is_free));
  });
}

}  // namespace

void join_narrow_sums(Steps& steps) {
  const std::vector<int> reads = read_counts(steps);
  const std::vector<int> writer = writers(steps);
  const auto is_narrow_matmul = [&](const View& view) {
    return view.dtype == DType::kBFloat16 && writer[view.buffer] >= 0 &&
           steps.list[writer[view.buffer]].call.kind == CallKind::kMatMul;
  };
  const auto last_code = [](const Call& call) {
    return call.body.terms[call.body.stores[0].value].code;
  };
  inline_where(steps, [&](const ProducerUse& use) {
    const Call& producer = steps.list[use.producer].call;
    const View& result = producer.outputs[0];
    const Code first = last_code(producer);
    const Code second = last_code(steps.list[use.reader].call);
    return !use.broadcast && result.dtype == DType::kFloat32 && !steps.live_out[result.buffer] &&
           reads[result.buffer] == 1 &&
           std::any_of(producer.inputs.begin(), producer.inputs.end(), is_narrow_matmul) &&
           ((first == Code::kCast && second == Code::kAdd) ||
            (first == Code::kAdd && second == Code::kCast));
  });
}

void repeat_cheap_steps(Steps& steps) {
  const std::vector<bool> stored = stored_anyway(steps);
  const std::vector<int> writer = writers(steps);
  inline_where(steps, [&](const ProducerUse& use) {
    const Call& producer = steps.list[use.producer].call;
    const InliningCost cost = cost_of(producer.body);
    if (!cost.repeatable || cost.operations > kCheap || (use.broadcast && cost.slow)) return false;
    if (producer.inputs.empty()) return true;
    if (stored[producer.outputs[0].buffer] || (use.broadcast && cost.operations > kTrivial)) {
      return false;
    }
    // The readers then keep the producer's inputs alive in place of its result.
    if (producer.inputs.size() == 1 && writer[producer.inputs[0].buffer] < 0) return true;
    int64_t read = 0;
    for (const View& view : producer.inputs) read += bytes_of(view);
    return 2 * read <= 3 * bytes_of(producer.outputs[0]);
  });
  repeat_masks(steps);
}

void inline_unaligned_steps(Steps& steps) {
  const std::vector<int> reads = read_counts(steps);
  const std::vector<int> calls_before = library_calls_before(steps);
  inline_where(steps, [&](const ProducerUse& use) {
    const Call& producer = steps.list[use.producer].call;
    const Call& reader = steps.list[use.reader].call;
    const View& result = producer.outputs[0];
    // A reader that only pads its input repeats fewer elements than any broadcast does.
    const bool repeats = 2 * element_count(reader.inputs[use.load.integer].shape) <=
                         element_count(reader.body.extents);
    if (repeats || steps.live_out[result.buffer] || reads[result.buffer] != 1 ||
        calls_before[use.producer] != calls_before[use.reader] ||
        producer.body.terms.size() > kMostInlinedTerms) {
      return false;
    }
    const std::optional<View> access = Accesses(reader).load(use.load);
    return !access || walk_of(*access) != walk_of(result) ||
           !common_space(space_of(producer), space_of(reader));
  });
}

}  // namespace shardwright::internal::fuse
