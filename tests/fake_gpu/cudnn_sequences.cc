// Each sequence runs as a graph of its own, with a batch of one and the sequence's real sizes. Only
// matmuls say which of their dimensions have lengths, so that is first spread to the other tensors.
#include "tests/fake_gpu/cudnn_sequences.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "tests/fake_gpu/fake.h"

namespace fake_gpu::cudnn {
namespace {

// For a tensor's uid and one of its dimensions, the uid of the lengths that bound it.
using Bounds = std::map<std::pair<int64_t, int>, int64_t>;

constexpr int kRows = 2;
constexpr int kColumns = 3;

void add_stated_bounds(const Operation& operation, Bounds& bounds) {
  const auto bound = [&](Attribute name, const Tensor& tensor, int dim) {
    if (const auto found = operation.lengths.find(name); found != operation.lengths.end())
      bounds[{tensor.uid, dim}] = found->second.uid;
  };
  if (operation.lengths.empty()) return;
  const std::vector<Tensor>& in = operation.inputs;
  bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, in[0], kRows);
  bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, in[0], kColumns);
  bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, in[1], kRows);
  bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, in[1], kColumns);
  bound(CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC, in[0], kRows);
  for (size_t k = 1; k < std::min<size_t>(in.size(), 3); ++k)
    bound(CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_KVDESC, in[k], kRows);
  for (const Tensor& result : operation.outputs) {
    bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, result, kRows);
    bound(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, result, kColumns);
    bound(CUDNN_ATTR_OPERATION_SDPA_FWD_SEQ_LEN_QDESC, result, kRows);
  }
}

// Between the input and the result of a pointwise operation, a reduction or a transpose.
void spread_bounds(const Operation& operation, Bounds& bounds) {
  const cudnnBackendDescriptorType_t type = operation.descriptor->type;
  if (type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR ||
      type == CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR)
    return;
  const Tensor& y = operation.outputs[0];
  for (const Tensor& x : operation.inputs) {
    for (int to = kRows; to <= kColumns && x.dims.size() == 4; ++to) {
      const int from =
          type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR ? kRows + kColumns - to : to;
      if (x.dims[from] != y.dims[to] || y.dims[to] == 1) continue;
      if (bounds.contains({x.uid, from})) bounds.insert({{y.uid, to}, bounds[{x.uid, from}]});
      if (bounds.contains({y.uid, to})) bounds.insert({{x.uid, from}, bounds[{y.uid, to}]});
    }
  }
}

Bounds bounds_of(const std::vector<Operation>& operations) {
  Bounds bounds;
  for (const Operation& operation : operations) add_stated_bounds(operation, bounds);
  for (size_t known = 0; std::exchange(known, bounds.size()) != bounds.size();) {
    for (const Operation& operation : operations) spread_bounds(operation, bounds);
  }
  return bounds;
}

class Sequences {
 public:
  Sequences(const std::vector<Operation>& operations, const Locate& locate)
      : operations_(operations), locate_(locate), bounds_(bounds_of(operations)) {
    for (const Operation& operation : operations) {
      for (const auto& [name, lengths] : operation.lengths) {
        if (std::ranges::count(lengths_, lengths.uid) == 0) lengths_.push_back(lengths.uid);
        read_table(lengths);
      }
      for (const Tensor& tensor : tensors_of(operation)) {
        if (tensor.ragged_offsets) read_table(*tensor.ragged_offsets);
      }
      // The front end gives the gradient of each query head's copy of a key the offsets of the
      // key's own gradient, and cuDNN multiplies them by the size of the group.
      const Tensor& x = operation.inputs[0];
      if (operation.descriptor->type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR &&
          x.ragged_offsets)
        multipliers_[x.uid] = x.dims[1] / operation.outputs[0].dims[1];
    }
    std::ranges::sort(lengths_);
  }

  void run() const {
    std::vector<int64_t> used;
    std::string line = "cudnn sequences";
    for (int64_t sequence = 0; sequence < std::ssize(tables_.at(lengths_[0])); ++sequence) {
      std::string sizes;
      size_t empty = 0;
      for (const int64_t uid : lengths_) {
        sizes += (sizes.empty() ? " " : "x") + std::to_string(number(uid, sequence));
        empty += number(uid, sequence) == 0 ? 1 : 0;
      }
      if (empty == lengths_.size()) continue;
      if (empty > 0) undefined_behaviour("cuDNN before 9.25 was given a sequence of" + sizes);
      line += sizes;
      used.push_back(sequence);
    }
    log(line);
    for (const int64_t sequence : used) run(sequence);
  }

 private:
  void read_table(const Tensor& table) {
    tables_[table.uid] = load<double>(table, locate_(table, 0, reach_of(table)));
  }

  int64_t number(int64_t uid, int64_t sequence) const {
    return static_cast<int64_t>(tables_.at(uid).at(sequence));
  }

  // In elements.
  int64_t start_of(const Tensor& tensor, int64_t sequence) const {
    if (!tensor.ragged_offsets) return tensor.dims[0] == 1 ? 0 : sequence * tensor.strides[0];
    const auto multiplier = multipliers_.find(tensor.uid);
    return number(tensor.ragged_offsets->uid, sequence) *
           (multiplier == multipliers_.end() ? 1 : multiplier->second);
  }

  // Makes the tensor one sequence's part of itself, and notes where that lies.
  void narrow(Tensor& tensor, int64_t sequence, bool is_result, Memory& memory) const {
    const int64_t start = start_of(tensor, sequence);
    tensor.dims[0] = 1;
    int tokens = kRows;
    for (const int dim : {kRows, kColumns}) {
      const auto bound = bounds_.find({tensor.uid, dim});
      if (bound == bounds_.end()) continue;
      const int64_t length = number(bound->second, sequence);
      if (length < 0 || length > tensor.dims[dim])
        undefined_behaviour("cuDNN was given a sequence length of " + std::to_string(length));
      tensor.dims[tokens = dim] = length;
    }
    if (tensor.is_virtual || memory.contains(tensor.uid)) return;
    Tensor with_gap = tensor;
    if (tensor.ragged_offsets) {
      const int64_t room = start_of(tensor, sequence + 1) - start;
      if (start < 0 || start % tensor.strides[tokens] != 0 ||
          room < tensor.dims[tokens] * tensor.strides[tokens])
        undefined_behaviour("cuDNN was given a sequence that does not fit between its offsets");
      if (is_result) with_gap.dims[tokens] = room / tensor.strides[tokens];
    }
    std::byte* place = locate_(tensor, start * element_bytes(tensor), reach_of(with_gap));
    if (is_result) store(with_gap, std::vector<float>(count_of(with_gap.dims), NAN), place);
    memory[tensor.uid] = place;
  }

  void run(int64_t sequence) const {
    std::vector<Operation> narrowed = operations_;
    Memory memory;
    for (Operation& operation : narrowed) {
      for (Tensor& input : operation.inputs) narrow(input, sequence, false, memory);
      for (Tensor& output : operation.outputs) narrow(output, sequence, true, memory);
    }
    interpret(narrowed, memory);
  }

  const std::vector<Operation>& operations_;
  const Locate& locate_;
  Bounds bounds_;
  std::vector<int64_t> lengths_;                   // The uids of the tables of lengths.
  std::map<int64_t, std::vector<double>> tables_;  // Lengths and offsets, by uid.
  std::map<int64_t, int64_t> multipliers_;
};

}  // namespace

bool has_sequence_lengths(const std::vector<Operation>& operations) {
  return std::ranges::any_of(operations, [](const Operation& one) { return !one.lengths.empty(); });
}

void interpret_sequences(const std::vector<Operation>& operations, const Locate& locate) {
  Sequences(operations, locate).run();
}

}  // namespace fake_gpu::cudnn
