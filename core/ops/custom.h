// How a graph represents a user's op.
//
// "Custom" is the node that the user sees. It decomposes into a "Stage" for each tensor that its
// body computes, and is differentiated through those. The planner makes it a "CustomWhole" if its
// gradient is given, or if it decomposes into one "Native" node, which a plug-in runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/op/library.h"

namespace shardwright::internal {

// Attributes beside kDefinitionAttr. A "Native" node also has each setting, with a dot before its
// name.
inline constexpr const char* kNameAttr = "$name";
inline constexpr const char* kLibraryAttr = "$library";
inline constexpr const char* kExpansionAttr = "$expansion";
// Set by `verify`: true asks for the pure expansion, and false for the best that applies.
inline constexpr const char* kCheckingAttr = "$checking";

// Throws a ValueError unless a name has from 1 to 200 bytes.
void check_user_name(const std::string& name);

// A node's `Definition` message for these inputs. A plain op is a node of a library with no name.
std::string trace(const Library& library, const LibraryNode& node,
                  const std::vector<TensorType>& inputs, const Attrs& settings);

// As `trace`, for expressions that are written already.
std::string define(const shardwright::te::Tensors& inputs, const shardwright::te::Tensors& outputs);

// A primitive whose nodes get their definitions from `tracer`.
Primitive custom_primitive(const std::string& name, Tracer tracer);

}  // namespace shardwright::internal
