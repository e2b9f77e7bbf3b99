// The graph's metadata lists the module's tensors, as in "p_up_bias: PARAMETER target='up.bias'".
// Each node has the text of the ATen call that it came from, which names such placeholders. A
// tensor that the optimizer computed ahead of time lists what it was computed from.
#include "models/onnx/torch_export.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace shardwright::internal::onnx {
namespace {

constexpr const char* kSignature = "pkg.torch.export.ExportedProgram.graph_signature";
constexpr const char* kFoldedFrom = "pkg.onnxscript.optimizer.folded_from";

class Restorer {
 public:
  explicit Restorer(File& file) : file_(file) {}

  TorchExport run() {
    read_signature();
    for (const auto& [name, stored] : file_.graph.initializers) {
      if (stored.array && is_float(stored.array->dtype())) record_.origins[name] = origins_of(name);
    }
    std::map<std::string, std::vector<Read>> by_call;
    for (const Read& read : reads_of_state()) {
      const Operation& reader = file_.graph.operations[read.operation];
      ++read_counts_[name_at(read)];
      if (is_fused_norm(reader)) {
        record_.with_norms.insert(name_at(read));
      } else {
        by_call[reader.aten_call].push_back(read);
      }
    }
    for (const auto& [call, reads] : by_call) match(arguments_of(call), reads);
    find_lost();
    restore_training_modes();
    std::vector<Copy> copies;
    for (auto& [key, copy] : copies_) copies.push_back(std::move(copy));
    add_copies(file_, copies);
    return std::move(record_);
  }

 private:
  void read_signature() {
    for (const absl::string_view line : absl::StrSplit(file_.metadata.at(kSignature), '\n')) {
      const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 2));
      if (words.size() < 3 || !words[0].ends_with(':')) continue;
      const std::vector<std::string> quoted = absl::StrSplit(words[2], '\'');
      if (quoted.size() > 2 && words[1] == "BUFFER_MUTATION") record_.written.insert(quoted[1]);
      const bool is_parameter = words[1] == "PARAMETER";
      if (quoted.size() < 3 ||
          !(is_parameter || words[1] == "BUFFER" || words[1] == "CONSTANT_TENSOR"))
        continue;
      targets_['%' + words[0].substr(0, words[0].size() - 1)] = quoted[1];
      (is_parameter ? record_.parameters : record_.buffers).insert(quoted[1]);
    }
  }

  Names origins_of(const std::string& name) const {
    std::vector<std::string> names = {name};
    if (const auto found = file_.value_metadata.find(name);
        found != file_.value_metadata.end() && found->second.contains(kFoldedFrom))
      names = absl::StrSplit(found->second.at(kFoldedFrom), '\'');
    std::erase_if(names, [&](const std::string& one) {
      return !record_.parameters.contains(one) && !record_.buffers.contains(one);
    });
    return {names.begin(), names.end()};
  }

  std::vector<Read> reads_of_state() const {
    std::vector<Read> reads;
    for (size_t n = 0; n < file_.graph.operations.size(); ++n) {
      const std::vector<std::string>& inputs = file_.graph.operations[n].inputs;
      for (size_t slot = 0; slot < inputs.size(); ++slot) {
        const auto found = record_.origins.find(inputs[slot]);
        if (found != record_.origins.end() && !found->second.empty()) reads.push_back({n, slot});
      }
    }
    return reads;
  }

  const std::string& name_at(const Read& read) const {
    return file_.graph.operations[read.operation].inputs[read.slot];
  }

  // A layer into which a batch norm was folded has that norm's call, and none of its tensors.
  static bool is_fused_norm(const Operation& operation) {
    return operation.op != "BatchNormalization" &&
           absl::StrContains(operation.aten_call, "target=torch.ops.aten._native_batch_norm");
  }

  // The module's tensors that a call took, in order.
  std::vector<std::string> arguments_of(const std::string& call) const {
    std::vector<std::string> names;
    for (const absl::string_view word : absl::StrSplit(call, absl::ByAnyChar(" ,()[]{}"))) {
      if (const auto found = targets_.find(std::string(word)); found != targets_.end())
        names.push_back(found->second);
    }
    return names;
  }

  // Pairs what a call's nodes read with what the call took. If as many are left over on each side,
  // the reads are of equal tensors that stand in for those arguments.
  void match(std::vector<std::string> arguments, const std::vector<Read>& reads) {
    const Names taken(arguments.begin(), arguments.end());
    std::vector<Read> left;
    for (const Read& read : reads) {
      const Names& origins = record_.origins.at(name_at(read));
      const auto is_origin = [&](const std::string& name) { return origins.contains(name); };
      if (std::erase_if(arguments, is_origin) == 0) left.push_back(read);
    }
    for (size_t k = 0; k < left.size(); ++k) {
      const std::string& stand_in = name_at(left[k]);
      if (left.size() == arguments.size() && read_counts_.at(stand_in) > 1) {
        copy_of(stand_in, arguments[k]).reads.push_back(left[k]);
      } else if (!std::ranges::includes(taken, record_.origins.at(stand_in))) {
        record_.read_indirectly.insert(stand_in);
      }
    }
  }

  Copy& copy_of(const std::string& stand_in, const std::string& tensor) {
    const auto [found, is_new] = copies_.try_emplace({stand_in, tensor});
    if (is_new) {
      // What was computed ahead of time, as by a transpose, does not have its tensor's shape.
      std::string name = record_.origins.at(stand_in).contains(stand_in) ? tensor : tensor + "_val";
      while (record_.origins.contains(name)) name += '_';
      record_.origins[name] = {tensor};
      found->second = {.name = name, .source = stand_in};
    }
    return found->second;
  }

  // Only the graph changes, so the file is still written back for evaluation.
  void restore_training_modes() {
    constexpr const char* kTrue = "$training";
    for (Operation& operation : file_.graph.operations) {
      const auto says = [&](const char* text) {
        return absl::StrContains(operation.aten_call, text);
      };
      if (operation.op == "BatchNormalization" &&
          says("aten._native_batch_norm_legit_functional.") && says(", True, "))
        operation.attributes["training_mode"] = int64_t{1};
      // Attention has no mode, and is given a ratio of 0 in evaluation.
      if (operation.op == "Dropout" && operation.inputs.size() == 2 &&
          (says(", True)") || says("aten.scaled_dot_product_attention.")))
        operation.inputs.emplace_back(kTrue);
    }
    const Array yes(DType::kBool, {}, {1});
    file_.graph.initializers.emplace_back(kTrue, Stored{std::make_shared<const Array>(yes)});
  }

  // A weight or a bias that no call names is the second name of a tied one, or is of a layer that
  // did not run. Any other may have been the 1 of a product, which the optimizer drops.
  void find_lost() {
    for (const std::string& name : record_.parameters) {
      if (leaf_of(name) != "weight" && leaf_of(name) != "bias") record_.lost.insert(name);
    }
    for (const Operation& operation : file_.graph.operations) {
      if (is_fused_norm(operation)) continue;
      for (const std::string& name : arguments_of(operation.aten_call)) {
        if (record_.parameters.contains(name)) record_.lost.insert(name);
      }
    }
    for (const auto& [name, origins] : record_.origins) {
      for (const std::string& origin : origins) record_.lost.erase(origin);
    }
  }

  File& file_;
  TorchExport record_;
  std::map<std::string, std::string> targets_;  // The name of each placeholder's tensor.
  std::map<std::string, int> read_counts_;
  std::map<std::pair<std::string, std::string>, Copy> copies_;  // By stand-in and tensor.
};

}  // namespace

std::optional<TorchExport> restore_torch_export(File& file) {
  if (!file.metadata.contains(kSignature)) return std::nullopt;
  return Restorer(file).run();
}

std::string leaf_of(const std::string& name) {
  const std::string leaf = name.substr(name.find_last_of("./") + 1);
  return leaf.ends_with(":0") ? leaf.substr(0, leaf.size() - 2) : leaf;
}

}  // namespace shardwright::internal::onnx
