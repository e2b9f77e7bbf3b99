#include "tests/cudnn/acceptance.h"

#include <algorithm>

#include "core/device/cuda_handles.h"
#include "kernels/devices.h"
#include "kernels/library/attention.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

size_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure its GPU's memory");
  return free;
}

// Without what cuDNN is not told.
Call without_places(Call call) {
  call.name.clear();
  for (std::vector<View>* views : {&call.inputs, &call.outputs}) {
    for (View& view : *views) {
      view.buffer = 0;
      view.offset %= kBufferAlignment;
    }
  }
  return call;
}

}  // namespace

std::vector<std::string> StandInLog::take(std::string_view prefix) {
  std::vector<std::string> lines;
  std::istringstream text(file_contents(file_));
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with(prefix)) lines.push_back(line);
  }
  folder_.write("log", "");
  return lines;
}

void add_cudnn_calls(const Plan& plan, std::vector<Call>& calls) {
  const PlanData& data = *PlanAccess::get(plan).data;
  for (int rank = 0; rank < data.ranks(); ++rank) {
    for (const Call& call : data.program_of(rank).calls) {
      if (call.kind != kAttentionCall && call.kind != kAttentionGradCall &&
          call.kind != CallKind("convolve"))
        continue;
      Call bare = without_places(call);
      if (std::ranges::find(calls, bare) == calls.end()) calls.push_back(std::move(bare));
    }
  }
}

std::vector<std::string> refusals_of(const std::vector<Call>& calls) {
  StandInLog log;
  std::vector<std::string> refusals;
  std::unique_ptr<Device> device = make_cuda_device(0);
  for (const Call& call : calls) {
    const size_t before = free_bytes();
    device->prepare(std::vector{&call});
    if (log.take("cudnn plan").empty()) {
      refusals.push_back("cuDNN refuses " + describe(call));
    } else if (free_bytes() != before) {
      refusals.push_back(fmt::format("cuDNN needs {} bytes, where {} are planned, for {}",
                                     before - free_bytes(), call.workspace_bytes, describe(call)));
    }
    // A device keeps its scratch memory, which would hide a later call's need of it.
    if (free_bytes() != before) device = make_cuda_device(0);
  }
  return refusals;
}

}  // namespace shardwright::internal
