// The libraries that built-in ops belong to. Those of library calls, such as "blas" and "dnn", come
// from the calls' entries in kernels/library/. The rest are declared here.
#include <algorithm>
#include <unordered_map>

#include "core/op/op.h"
#include "core/op/registry.h"

namespace shardwright::internal {
namespace {

std::vector<LibraryListing> (*library_call_listings)() = nullptr;

LibraryListing without_ops(const char* library, std::vector<std::string> needs,
                           const std::vector<std::string>& nodes, Expansion expansion) {
  LibraryListing listing{library, std::move(needs), {}, {std::move(expansion)}};
  for (const std::string& node : nodes) listing.nodes.push_back({node, {}});
  return listing;
}

// "standard" comes first, and the others follow in alphabetical order.
std::vector<LibraryListing> make_listings() {
  const std::vector<std::string> collectives = {"all_reduce", "reduce",         "broadcast",
                                                "all_gather", "reduce_scatter", "all_to_all",
                                                "send",       "receive"};
  std::vector<LibraryListing> all = {
      {.library = "standard",
       .nodes = {{"reduce",
                  {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceAny", "ReduceAll"}},
                 {"copy", {"Identity"}},
                 {"fill", {"Full", "FullLike", "ZerosLike", "OnesLike"}},
                 {"transpose", {"Transpose"}}},
       .expansions = {{kPure}}},
      without_ops("linalg", {"lapack", "blas"}, {"cholesky", "solve", "inv", "tensordot"},
                  {"composed"}),
      without_ops("mpi", {}, collectives, vendor_expansion("OpenMPI", DeviceKind::kCpu)),
      without_ops("nccl", {}, collectives, vendor_expansion("NCCL", DeviceKind::kCuda)),
      without_ops("pblas", {"blas", "mpi", "nccl"}, {"pgemm", "pgemv"}, {"composed"}),
  };
  if (library_call_listings != nullptr) {
    for (LibraryListing& listing : library_call_listings()) all.push_back(std::move(listing));
  }
  std::stable_sort(all.begin() + 1, all.end(),
                   [](const auto& a, const auto& b) { return a.library < b.library; });
  return all;
}

const std::vector<LibraryListing>& all_listings() {
  static const std::vector<LibraryListing> kListings = make_listings();
  return kListings;
}

}  // namespace

Expansion vendor_expansion(const char* name, DeviceKind device) { return {name, {name}, device}; }

bool list_library_calls(std::vector<LibraryListing> (*listings)()) {
  library_call_listings = listings;
  return true;
}

std::vector<Library> builtin_libraries() {
  std::vector<Library> all;
  std::vector<std::string> environments;
  for (const LibraryListing& listing : all_listings()) {
    if (all.empty() || all.back().name != listing.library)
      all.push_back({listing.library, listing.needs});
    for (const LibraryListing::ListedNode& node : listing.nodes)
      all.back().nodes.push_back({.name = node.name, .expansions = listing.expansions});
    // An environment belongs to the first library that uses it.
    for (const Expansion& expansion : listing.expansions) {
      for (const std::string& name : expansion.environments) {
        if (std::ranges::count(environments, name) > 0) continue;
        environments.push_back(name);
        all.back().environments.push_back({name});
      }
    }
  }
  return all;
}

const LibraryListing* listing_of(const Op& op) {
  static const auto kByOp = [] {
    std::unordered_map<const Op*, const LibraryListing*> by_op;
    for (const LibraryListing& listing : all_listings()) {
      for (const LibraryListing::ListedNode& node : listing.nodes) {
        for (const std::string& name : node.ops) by_op.try_emplace(&builtin_op(name), &listing);
      }
    }
    return by_op;
  }();
  const auto found = kByOp.find(&op);
  return found == kByOp.end() ? nullptr : found->second;
}

}  // namespace shardwright::internal
