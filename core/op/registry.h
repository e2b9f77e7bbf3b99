// Looking things up in the registered libraries.
#pragma once

#include <string>
#include <vector>

#include "core/op/library.h"

namespace shardwright::internal {

inline constexpr const char* kPure = "pure";

std::vector<Library> builtin_libraries();
// Adds one that a folder above core/ declares. For the initialiser of a static variable.
bool add_builtin_library(Library (*make)());

// The library and the node that a built-in op belongs to. Both are null if it has none.
std::pair<const Library*, const LibraryNode*> library_of_op(const std::string& op);

// Each is a ValueError if there is none of that name.
Library find_library(const std::string& name);
const LibraryNode& find_node(const Library& library, const std::string& name);

// The environments that an expansion needs, each after those that it needs itself.
std::vector<Environment> environments_of(const std::vector<std::string>& names);

// Why one of its environments cannot be had on this host, or nothing.
std::string why_not_here(const Expansion& expansion);
// Why its kind of device or its `check_op` rules out a site, or nothing.
std::string why_not(const Expansion& expansion, const Site& site);

// The largest head of cuDNN's attention on an architecture, such as 90 for sm_90.
int64_t largest_cudnn_head(int architecture, bool with_gradient);
// Why cuDNN cannot run attention on queries of this type, or nothing.
std::string why_not_cudnn(DType dtype, const Shape& query, bool packed, int64_t largest_head);

std::vector<std::filesystem::path> loaded_plugins();

}  // namespace shardwright::internal
