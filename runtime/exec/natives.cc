#include "runtime/exec/natives.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/op/registry.h"
#include "core/ops/custom.h"

namespace shardwright::internal {
namespace {

class NativeKernel : public Kernel {
 public:
  NativeKernel(const Call& call, Expansion expansion, const Handles& handles, Device& device)
      : name_(call.name),
        expansion_(std::move(expansion)),
        device_(device),
        call_{.handles = &handles} {
    const int gpu = device.kind() == DeviceKind::kCuda ? device.native_stream().ordinal : -1;
    for (const View& view : call.inputs) {
      call_.inputs.emplace_back(nullptr, view.dtype, view.shape).gpu = gpu;
      call_.inputs.back().writable = false;
    }
    for (const View& view : call.outputs)
      call_.outputs.emplace_back(nullptr, view.dtype, view.shape).gpu = gpu;
    for (const auto& [name, value] : call.attrs) {
      if (name.starts_with('.')) call_.settings[name.substr(1)] = value;
    }
  }

  void launch(const Operands& operands) override {
    for (size_t k = 0; k < call_.inputs.size(); ++k) call_.inputs[k].data = operands.inputs[k];
    for (size_t k = 0; k < call_.outputs.size(); ++k) call_.outputs[k].data = operands.outputs[k];
    call_.stream = device_.native_stream().handle;
    try {
      expansion_.run(call_);
    } catch (const std::exception& error) {
      throw Error(fmt::format(R"("{}": its expansion "{}" failed: {})", name_, expansion_.name,
                              error.what()));
    }
  }

 private:
  std::string name_;
  Expansion expansion_;
  Device& device_;
  NativeCall call_;
};

}  // namespace

Natives::~Natives() {
  for (auto name = order_.rbegin(); name != order_.rend(); ++name) handles_.by_name.erase(*name);
}

std::shared_ptr<Kernel> Natives::prepare(const Call& call, Device& device) {
  const Library library = find_library(attr<std::string>(call.attrs, kLibraryAttr));
  const LibraryNode& node = find_node(library, attr<std::string>(call.attrs, kNameAttr));
  const auto& name = attr<std::string>(call.attrs, kExpansionAttr);
  const auto found = std::ranges::find(node.expansions, name, &Expansion::name);
  const std::string why = found == node.expansions.end() || !found->run
                              ? "the plug-in here lacks it"
                              : why_not_here(*found);
  if (!why.empty())
    throw Error(fmt::format(R"("{}" cannot run as "{}": {})", call.name, name, why));
  for (const Environment& environment : environments_of(found->environments)) {
    if (handles_.by_name.contains(environment.name)) continue;
    std::shared_ptr<void> handle = environment.set_up ? environment.set_up(handles_) : nullptr;
    handles_.by_name[order_.emplace_back(environment.name)] = std::move(handle);
  }
  return std::make_shared<NativeKernel>(call, *found, handles_, device);
}

}  // namespace shardwright::internal
