#include "core/passes/expansions.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/op/op.h"
#include "core/op/registry.h"
#include "core/ops/custom.h"
#include "proto/terms.pb.h"

namespace shardwright::internal {
namespace {

struct ExpansionCandidate {
  std::string name;
  std::string why_not;
  bool is_native = false;
};

using ExpansionCandidates = std::vector<ExpansionCandidate>;

// In any letter case.
bool is_named(const std::string& name, const std::string& asked) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(name, asked, {}, lower, lower);
}

const ExpansionCandidate* find(const ExpansionCandidates& candidates, const std::string& name) {
  const auto found = std::ranges::find_if(
      candidates, [&](const ExpansionCandidate& each) { return is_named(each.name, name); });
  return found == candidates.end() ? nullptr : &*found;
}

// Attention that may have any mask or dropout, or that the planner has made. No kernel takes all
// its forms, so it follows a choice for its whole library only where it can.
bool is_general_attention(const Op& op) {
  return (op.is(kMatrix) && op.is(kRandom)) || (op.is(kFusedAttention) && op.doc_text.empty());
}

class ExpansionChooser {
 public:
  ExpansionChooser(const Ir& ir, const Target& target, Precision precision,
                   const std::map<std::string, std::string>& defaults)
      : ir_(ir), target_(target), precision_(precision), defaults_(defaults) {}

  void choose(Node& node) {
    if (node.op->is(kUserDefined)) return choose_custom(node);
    const bool is_asked = node.attrs.contains(kExpansionAttr);
    if (!is_asked && defaults_.empty()) return;
    const LibraryListing* listing = listing_of(*node.op);
    ExpansionCandidates candidates =
        listing == nullptr ? ExpansionCandidates{{kPure}} : candidates_of(node, *listing);
    if (!is_asked && is_general_attention(*node.op))
      std::erase_if(candidates, [](const auto& each) { return !each.why_not.empty(); });
    const std::string library = listing == nullptr ? "" : listing->library;
    const ExpansionCandidate* asked = find_asked(node, candidates, library, "");
    node.origin.pure = asked != nullptr && asked->name == kPure;
    node.attrs.erase(kExpansionAttr);
  }

  // A choice that no node could take is a misspelling, unless its library has it.
  ExpansionChoices finish() {
    for (const auto& [name, expansion] : defaults_) {
      if (taken_.contains(name)) continue;
      const Library library = find_library(name);
      std::set<std::string> names;
      for (const LibraryNode& node : library.nodes) {
        if (node.body) names.insert(kPure);
        for (const Expansion& each : node.expansions) names.insert(each.name);
      }
      const std::string& asked = expansion;
      if (std::ranges::any_of(names,
                              [&](const std::string& each) { return is_named(each, asked); }))
        continue;
      throw ValueError(fmt::format(R"(the library "{}" has no expansion "{}", only {})", name,
                                   expansion, fmt::join(names, ", ")));
    }
    return std::move(result_);
  }

 private:
  // The probe sees the types that the precision pass will give the node.
  ExpansionCandidates candidates_of(const Node& node, const LibraryListing& listing) const {
    std::vector<TensorType> inputs = ir_.types(node.inputs);
    for (TensorType& type : inputs) {
      if (precision_ == Precision::kFp64 && is_float(type.dtype)) type.dtype = DType::kFloat64;
      if (precision_ == Precision::kBf16Mixed && node.op->is(kMatrix) &&
          type.dtype == DType::kFloat32)
        type.dtype = DType::kBFloat16;
    }
    Attrs attrs = node.attrs;
    // The probe of a library call is about the part of a composite that names the call.
    if (node.op->decomposes()) {
      const Decomposed parts = decompose_alone(*node.op, inputs, attrs);
      for (const Node& part : parts.ir->nodes) {
        if (part.op->library_call.empty()) continue;
        inputs = parts.ir->types(part.inputs);
        attrs = part.attrs;
      }
    }
    ExpansionCandidates candidates;
    for (const Expansion& expansion : listing.expansions) {
      std::string why = why_not(expansion, {.device = target_.device});
      if (why.empty() && expansion.device) why = listing.why_not(inputs, attrs, target_);
      candidates.push_back({expansion.name, why});
    }
    return candidates;
  }

  const ExpansionCandidate* find_asked(const Node& node, const ExpansionCandidates& candidates,
                                       const std::string& library, std::string name) {
    const bool is_own = node.attrs.contains(kExpansionAttr);
    const auto given = defaults_.find(library);
    if (given != defaults_.end()) name = given->second;
    if (is_own) name = attr<std::string>(node.attrs, kExpansionAttr);
    const ExpansionCandidate* asked = find(candidates, name);
    if (asked == nullptr && !is_own) return nullptr;
    if (!is_own) taken_.insert(library);
    if (asked != nullptr && asked->why_not.empty()) return asked;
    std::vector<std::string> others;
    for (const ExpansionCandidate& each : candidates) {
      if (each.why_not.empty()) others.push_back(each.name);
    }
    throw PlanError(fmt::format(
        "{}: the expansion \"{}\"{} does not apply: {}. Those that do: {}.", describe(node.origin),
        name, is_own ? "" : ", its library's default,",
        asked == nullptr ? "it has none of that name" : asked->why_not, fmt::join(others, ", ")));
  }

  void choose_custom(Node& node) {
    proto::Definition stored;
    stored.ParseFromString(attr<std::string>(node.attrs, kDefinitionAttr));
    const bool is_retyped =
        precision_ == Precision::kFp64 && std::ranges::any_of(node.inputs, [&](int input) {
          return is_float(ir_.type(input).dtype) && ir_.type(input).dtype != DType::kFloat64;
        });
    ExpansionCandidates candidates;
    for (const proto::Definition::Expansion& each : stored.expansions()) {
      ExpansionCandidate& candidate = candidates.emplace_back(ExpansionCandidate{
          each.name(),
          target_.device == DeviceKind::kCpu ? each.why_not_on_cpu() : each.why_not_on_cuda(),
          !each.has_body()});
      if (!candidate.is_native || !candidate.why_not.empty()) continue;
      if (is_retyped) candidate.why_not = "fp64 changes the types that it was checked for";
      if (!is_registered(stored.library()))
        candidate.why_not = "its plug-in is not loaded; give --plugin, or call load_plugin";
    }
    candidates.push_back({kPure});
    const bool checks = node.attrs.contains(kCheckingAttr);
    const char* const reference = checks && attr<bool>(node.attrs, kCheckingAttr) ? kPure : "";
    const ExpansionCandidate* chosen = find_asked(node, candidates, stored.library(),
                                                  checks ? reference : stored.default_expansion());
    node.origin.pure = chosen != nullptr && stored.library().empty();
    if (chosen == nullptr)
      chosen = &*std::ranges::find(candidates, "", &ExpansionCandidate::why_not);
    node.attrs[kExpansionAttr] = chosen->name;
    if (chosen->is_native || stored.has_gradient()) node.op = &builtin_op("CustomWhole");
    if (!stored.library().empty()) result_.by_node[node.origin.name] = chosen->name;
  }

  bool is_registered(const std::string& name) {
    const auto [known, is_new] = registered_.try_emplace(name);
    if (is_new) known->second = std::ranges::count(libraries(), name, &Library::name) > 0;
    return known->second;
  }

  const Ir& ir_;
  const Target& target_;
  Precision precision_;
  const std::map<std::string, std::string>& defaults_;
  std::set<std::string> taken_;
  std::map<std::string, bool> registered_;
  ExpansionChoices result_;
};

}  // namespace

ExpansionChoices choose_expansions(Ir& ir, const Target& target, Precision precision,
                                   const std::map<std::string, std::string>& defaults) {
  ExpansionChooser chooser(ir, target, precision, defaults);
  for (Node& node : ir.nodes) chooser.choose(node);
  return chooser.finish();
}

}  // namespace shardwright::internal
