// Launches as a CUDA graph, which the GPU runs with no host between its kernels.
#include "kernels/cuda/kernels.h"

namespace shardwright::internal {
namespace {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

Graph capture(cudaStream_t stream, const std::function<void()>& launches) {
  // NCCL's threads may call CUDA meanwhile.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a graph");
  cudaGraph_t graph = nullptr;
  try {
    launches();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    cudaGetLastError();  // A capture that was broken fails to end, which no later call should see.
    const Graph abandoned(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "finish a graph");
  return Graph(graph);
}

class Recording final : public Kernel {
 public:
  Recording(Gpu& gpu, const std::function<void()>& launches)
      : gpu_(gpu), scratch_(gpu.hold_scratch()) {
    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiate(&ready, capture(gpu.stream(), launches).get(), 0), "load a graph");
    ready_.reset(ready);
  }

  void launch(const Operands& /*operands*/) override {
    check(cudaGraphLaunch(ready_.get(), gpu_.stream()), "launch a graph");
  }

 private:
  Gpu& gpu_;
  std::shared_ptr<Buffer> scratch_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> ready_;
};

}  // namespace

std::shared_ptr<Kernel> record_graph(Gpu& gpu, const std::function<void()>& launches) {
  return std::make_shared<Recording>(gpu, launches);
}

}  // namespace shardwright::internal
