// A copy of what cuDNN's graph API was told. The real library keeps its own, but does not give all
// of it back.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace fake_gpu::cudnn {

using Attribute = cudnnBackendAttributeName_t;
using Sizes = std::vector<int64_t>;

struct Descriptor {
  cudnnBackendDescriptorType_t type{};
  bool finalized = false;
  std::map<Attribute, Sizes> integers;  // Enumerations, booleans and pointers too.
  std::map<Attribute, double> reals;
  std::map<Attribute, cudnnBackendAttributeType_t> types;
  std::map<Attribute, std::vector<std::shared_ptr<const Descriptor>>> children;

  // These give `otherwise` for an attribute that was not set.
  int64_t integer(Attribute name, int64_t otherwise = 0) const {
    const auto found = integers.find(name);
    return found == integers.end() || found->second.empty() ? otherwise : found->second[0];
  }
  double real(Attribute name, double otherwise) const {
    const auto found = reals.find(name);
    return found == reals.end() ? otherwise : found->second;
  }

  bool has_child(Attribute name) const { return children.contains(name); }
  const Descriptor& child(Attribute name) const { return *children.at(name).at(0); }
};

}  // namespace fake_gpu::cudnn
