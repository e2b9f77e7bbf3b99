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

// One line of the signature.
struct Entry {
  std::string name;
  std::string kind;
  std::string target;
};

std::vector<Entry> entries_of(const File& file) {
  std::vector<Entry> entries;
  if (!file.metadata.contains(kSignature)) return entries;
  for (const absl::string_view line : absl::StrSplit(file.metadata.at(kSignature), '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    if (words.size() < 2 || !words[0].ends_with(':')) continue;
    const std::vector<std::string> quoted = absl::StrSplit(words.back(), '\'');
    entries.push_back(
        {words[0].substr(0, words[0].size() - 1), words[1], quoted.size() > 2 ? quoted[1] : ""});
  }
  return entries;
}

bool is_state(const std::string& kind) {
  return kind == "PARAMETER" || kind == "BUFFER" || kind == "CONSTANT_TENSOR";
}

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
    for (const auto& [name, kind, target] : entries_of(file_)) {
      if (kind == "BUFFER_MUTATION") record_.written.insert(target);
      if (!is_state(kind)) continue;
      targets_['%' + name] = target;
      (kind == "PARAMETER" ? record_.parameters : record_.buffers).insert(target);
    }
  }

  Names origins_of(const std::string& name) const {
    std::vector<std::string> names = sources_of(file_, name);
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

TorchSignature torch_signature(const File& file) {
  TorchSignature signature;
  size_t place = 0;
  for (const auto& [name, kind, target] : entries_of(file)) {
    if (is_state(kind)) signature.placeholders[target] = name;
    if (kind == "USER_INPUT" && place < file.graph.inputs.size())
      signature.renamed_inputs[file.graph.inputs[place++].name] = name;
    if (is_state(kind) || kind == "USER_INPUT") signature.inputs.insert(name);
    if (kind == "USER_OUTPUT" && name != "None") signature.outputs.push_back(name);
  }
  return signature;
}

std::vector<std::string> sources_of(const File& file, const std::string& initializer) {
  const auto found = file.value_metadata.find(initializer);
  if (found == file.value_metadata.end() || !found->second.contains(kFoldedFrom))
    return {initializer};
  return absl::StrSplit(found->second.at(kFoldedFrom), '\'');
}

std::string leaf_of(const std::string& name) {
  const std::string leaf = name.substr(name.find_last_of("./") + 1);
  return leaf.ends_with(":0") ? leaf.substr(0, leaf.size() - 2) : leaf;
}

}  // namespace shardwright::internal::onnx
