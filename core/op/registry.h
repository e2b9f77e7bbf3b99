// Looking things up in the registered libraries.
#pragma once

#include <string>
#include <vector>

#include "core/device/target.h"
#include "core/op/library.h"

namespace shardwright::internal {

inline constexpr const char* kPure = "pure";

struct Op;

// Some nodes of a built-in library, which have the same expansions.
struct LibraryListing {
  struct ListedNode {
    std::string name;
    std::vector<std::string> ops;  // The public ops that it stands for.
  };

  // Why an expansion for the target's device cannot run a node with these inputs and attributes,
  // or nothing.
  std::string why_not(const std::vector<TensorType>& inputs, const Attrs& attrs,
                      const Target& target) const {
    return probe == nullptr ? "" : probe(inputs, attrs, target);
  }

  std::string library = {};
  std::vector<std::string> needs = {};
  std::vector<ListedNode> nodes = {};
  std::vector<Expansion> expansions = {};  // The best first.
  std::string (*probe)(const std::vector<TensorType>& inputs, const Attrs& attrs,
                       const Target& target) = nullptr;
};

// An expansion that needs the environment of the same name.
Expansion vendor_expansion(const char* name, DeviceKind device);

std::vector<Library> builtin_libraries();
// Folders above core/ add to the built-in libraries through these two, from the initialiser of a
// static variable.
bool add_builtin_library(Library (*make)());
bool list_library_calls(std::vector<LibraryListing> (*listings)());

// The listing that has a built-in op, or null if there is none.
const LibraryListing* listing_of(const Op& op);

// Each is a ValueError if there is none of that name.
Library find_library(const std::string& name);
const LibraryNode& find_node(const Library& library, const std::string& name);

// The environments that an expansion needs, each after those that it needs itself.
std::vector<Environment> environments_of(const std::vector<std::string>& names);

// Why one of its environments cannot be had on this host, or nothing.
std::string why_not_here(const Expansion& expansion);
// Why its kind of device or its `check_op` rules out a site, or nothing.
std::string why_not(const Expansion& expansion, const Site& site);

std::vector<std::filesystem::path> loaded_plugins();

}  // namespace shardwright::internal
