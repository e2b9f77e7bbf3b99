#include "models/onnx/torch_calls.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace shardwright::internal::onnx {
namespace {

// What follows the first `open`, up to the next `close` or the end.
std::string between(std::string_view text, std::string_view open, std::string_view close) {
  const size_t start = text.find(open);
  if (start == std::string_view::npos) return "";
  text.remove_prefix(start + open.size());
  return std::string(text.substr(0, text.find(close)));
}

struct StackFrame {
  std::string file;
  std::string number;
  std::string line;
  bool is_forward = false;
};

std::vector<StackFrame> frames_of(const std::string& trace) {
  std::vector<StackFrame> frames;
  for (const absl::string_view row : absl::StrSplit(trace, '\n')) {
    const std::string text(absl::StripAsciiWhitespace(row));
    if (text.starts_with("File \"")) {
      frames.push_back({.file = between(text, "\"", "\""),
                        .number = between(text, "\", line ", ","),
                        .is_forward = text.ends_with(" in forward")});
    } else if (!frames.empty()) {
      frames.back().line += text;
    }
  }
  return frames;
}

// The trace has a frame for each function named `forward`. One that belongs to no module, and that
// was not called by name as in `super().forward(x)`, is likely an autograd.Function's.
bool may_be_in_function(const std::vector<StackFrame>& frames, int modules) {
  int unexplained = -modules;
  for (size_t k = 0; k < frames.size(); ++k) {
    if (absl::StrContains(frames[k].line, ".apply(")) return true;
    if (frames[k].is_forward && (k == 0 || !absl::StrContains(frames[k - 1].line, "forward(")))
      ++unexplained;
  }
  // A module that is made on the spot, as in `nn.Tanh()(x)`, is not among the recorded ones.
  return modules > 0 && unexplained > 0 && !absl::StrContains(frames.back().file, "/torch/nn/");
}

TorchCall call_of(const Operation& node) {
  TorchCall call{.name = between(node.aten_call, "%", " "),
                 .op = between(node.aten_call, "target=torch.ops.aten.", ".")};
  const std::string arguments = between(node.aten_call, "(args = ", "\n");
  call.arguments = absl::StrSplit(arguments, absl::ByAnyChar(" ,()[]{}"), absl::SkipEmpty());
  for (const std::string& word : call.arguments) {
    if (word.starts_with('%')) call.tensors.push_back(word.substr(1));
  }
  const std::vector<StackFrame> frames = frames_of(node.stack_trace);
  if (frames.empty()) return call;
  call.line = frames.back().line;
  // The exporter turns such a block into generated code, and traces that again.
  call.is_in_block = frames.back().file.starts_with("<eval_with_key>") &&
                     absl::StrContains(call.line, "torch.ops.");
  call.may_be_in_function = may_be_in_function(frames, node.module_depth);
  for (const StackFrame& frame : frames) {
    if (!frame.file.starts_with('<') && !absl::StrContains(frame.file, "/torch/nn/"))
      call.location = frame.file.substr(frame.file.find_last_of("/\\") + 1) + ':' + frame.number;
  }
  return call;
}

}  // namespace

std::vector<TorchCall> torch_calls(Subgraph& graph) {
  std::vector<TorchCall> calls;
  std::map<std::string, size_t> places;
  for (Operation& node : graph.operations) {
    if (node.aten_call.empty()) continue;
    const auto [place, is_new] = places.try_emplace(node.aten_call, calls.size());
    if (is_new) calls.push_back(call_of(node));
    calls[place->second].nodes.push_back(&node);
  }
  return calls;
}

bool is_detach_name(std::string_view name) {
  return name.substr(0, name.find_last_not_of("_0123456789") + 1) == "detach";
}

}  // namespace shardwright::internal::onnx
