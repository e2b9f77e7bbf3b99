// The cuDNN stand-in notices a caller's mistakes.
#include <cudnn.h>

#include <thread>

#include "core/device/cuda_handles.h"
#include "kernels/devices.h"
#include "tests/cuda/library_calls.h"
#include "tests/cudnn/fixture.h"
#include "tests/fake_gpu/fake.h"

namespace shardwright::internal {
namespace {

using ::testing::HasSubstr;

// Builds a 1 x 1 convolution of tensors 1 and 2 into tensor 3, with no front end to check it.
class BareConvolution {
 public:
  BareConvolution() {
    const Descriptor settings = make(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    set(settings, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, {CUDNN_DATA_FLOAT});
    set(settings, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
        {CUDNN_CROSS_CORRELATION});
    set_numbers(settings, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2});
    set_numbers(settings, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {0, 0});
    set_numbers(settings, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {0, 0});
    set_numbers(settings, CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1});
    set_numbers(settings, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {1, 1});
    const Descriptor operation = make(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    set_child(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, settings);
    set_child(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, tensor(1));
    set_child(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, tensor(2));
    set_child(operation, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, tensor(3));
    const Descriptor graph = make(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    set_child(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, operation);
    const Descriptor heuristics = make(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    set_child(heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    set(heuristics, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, {CUDNN_HEUR_MODE_A});
    expect_success(cudnnBackendFinalize(heuristics));
    Descriptor engine = make(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count = 0;
    expect_success(cudnnBackendGetAttribute(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                            CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine));
    set(plan_, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, {engine});
    expect_success(cudnnBackendFinalize(plan_));
  }

  // Tensor k lies k KiB into the memory, and the workspace after them.
  cudnnStatus_t execute(cudnnHandle_t handle, std::initializer_list<int64_t> uids,
                        std::byte* memory) {
    std::vector<void*> pointers;
    for (const int64_t uid : uids) pointers.push_back(memory + (uid << 10));
    const Descriptor pack = make(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    set_numbers(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, uids);
    expect_success(cudnnBackendSetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                                            CUDNN_TYPE_VOID_PTR, std::ssize(pointers),
                                            pointers.data()));
    set(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, {memory + (4 << 10)});
    expect_success(cudnnBackendFinalize(pack));
    return cudnnBackendExecute(handle, plan_, pack);
  }

 private:
  using Descriptor = cudnnBackendDescriptor_t;
  using Attribute = cudnnBackendAttributeName_t;

  static void expect_success(cudnnStatus_t status) { EXPECT_EQ(status, CUDNN_STATUS_SUCCESS); }

  Descriptor make(cudnnBackendDescriptorType_t type) {
    Descriptor descriptor = nullptr;
    expect_success(cudnnBackendCreateDescriptor(type, &descriptor));
    return owned_.emplace_back(descriptor).get();
  }

  template <typename T>
  static void set(Descriptor of, Attribute name, cudnnBackendAttributeType_t type,
                  std::initializer_list<T> values) {
    expect_success(cudnnBackendSetAttribute(of, name, type, std::ssize(values), values.begin()));
  }
  static void set_numbers(Descriptor of, Attribute name, std::initializer_list<int64_t> numbers) {
    set(of, name, CUDNN_TYPE_INT64, numbers);
  }
  static void set_child(Descriptor of, Attribute name, Descriptor child) {
    expect_success(cudnnBackendFinalize(child));
    set(of, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, {child});
  }

  Descriptor tensor(int64_t uid) {
    const Descriptor made = make(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    set(made, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, {CUDNN_DATA_FLOAT});
    set_numbers(made, CUDNN_ATTR_TENSOR_DIMENSIONS, {8, 8, 1, 1});
    set_numbers(made, CUDNN_ATTR_TENSOR_STRIDES, {8, 1, 1, 1});
    set_numbers(made, CUDNN_ATTR_TENSOR_UNIQUE_ID, {uid});
    set_numbers(made, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {16});
    return made;
  }

  std::vector<Owned<Descriptor, cudnnBackendDestroyDescriptor>> owned_;
  Descriptor plan_ = make(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
};

class CudnnStandIn : public CudnnTest {
 protected:
  using Mistake = std::function<void(Operands&)>;

  // The error of the first result, when the kernel of `told` runs on the operands of `call`.
  static double error_of(const Call& call, const Call& told, const Mistake& mistake) {
    struct Mistaken final : Kernel {
      void launch(const Operands& operands) override {
        Operands wrong = operands;
        mistake(wrong);
        kernel->launch(wrong);
      }
      std::shared_ptr<Kernel> kernel;
      Mistake mistake;
    };
    const std::unique_ptr<Device> device = make_cuda_device(0);
    Mistaken mistaken;
    mistaken.kernel = device->prepare(std::vector{&told})[0];
    mistaken.mistake = mistake;
    const Contents start = random_contents(call);
    const int buffer = call.outputs[0].buffer;
    return relative_error(run_kernel(*device, mistaken, call, start).at(buffer),
                          run_call(Runner::kReference, call, start).at(buffer));
  }

  double error_after(const Mistake& mistake) const { return error_of(call_, call_, mistake); }

  const Call call_ = attention({{2, 64, 4, 32}, 2}).forward;
};

TEST_F(CudnnStandIn, GivesWrongNumbersForAWrongStride) {
  const Mistake none = [](Operands&) {};
  EXPECT_LT(error_of(call_, call_, none), 2e-2);
  for (size_t operand = 0; operand < 4; ++operand) {
    for (const int dim : {0, 1, 2}) {
      Call told = call_;
      (operand < 3 ? told.inputs[operand] : told.outputs[0]).strides[dim] -= 8;
      EXPECT_GT(error_of(call_, told, none), 0.1) << describe(told);
    }
  }
  EXPECT_THAT(log_.take("cudnn execute"), testing::SizeIs(1 + 4 * 3));
}

TEST_F(CudnnStandIn, GivesWrongNumbersForMemoryThatIsUsedTwice) {
  EXPECT_GT(error_after([](Operands& all) { all.workspace = all.inputs[0]; }), 1);
  EXPECT_GT(error_after([](Operands& all) { all.workspace = all.outputs[0]; }), 1);
  EXPECT_GT(error_after([](Operands& all) { all.outputs[1] = all.inputs[0]; }), 1);
}

TEST_F(CudnnStandIn, RefusesPointersThatAreMisalignedOrNull) {
  const auto is_refused_as = [](const char* status) {
    return testing::ThrowsMessage<Error>(HasSubstr(status));
  };
  EXPECT_THAT([&] { error_after([](Operands& all) { all.inputs[1] += 8; }); },
              is_refused_as("MISALIGNED_POINTER"));
  EXPECT_THAT([&] { error_after([](Operands& all) { all.workspace = nullptr; }); },
              is_refused_as("NULL_POINTER"));
}

TEST_F(CudnnStandIn, EndsTheProcessForMemoryThatIsTooSmall) {
  const auto broke_a_rule = testing::ExitedWithCode(fake_gpu::kBrokenRuleStatus);
  EXPECT_EXIT(error_after([](Operands& all) { all.outputs[0] += 16; }), broke_a_rule,
              "a tensor of cuDNN's");
  Call cramped = call_;
  cramped.workspace_bytes = 16;
  EXPECT_EXIT(error_of(cramped, call_, [](Operands&) {}), broke_a_rule, "cuDNN's workspace");
}

TEST_F(CudnnStandIn, RefusesAMissingTensorAndAThreadWithNoDevice) {
  const std::unique_ptr<Device> device = make_cuda_device(0);
  const std::unique_ptr<Buffer> memory = device->allocate(1 << 20);
  cudnnHandle_t handle = nullptr;
  ASSERT_EQ(cudnnCreate(&handle), CUDNN_STATUS_SUCCESS);
  const Owned<cudnnHandle_t, cudnnDestroy> owner(handle);
  cudnnSetStream(handle, static_cast<cudaStream_t>(device->native_stream().handle));
  BareConvolution convolution;
  EXPECT_EQ(convolution.execute(handle, {1, 2, 3}, memory->data()), CUDNN_STATUS_SUCCESS);
  EXPECT_EQ(convolution.execute(handle, {1, 3}, memory->data()), CUDNN_STATUS_BAD_PARAM);
  std::jthread([&] {
    cudnnHandle_t other = nullptr;
    EXPECT_EQ(cudnnCreate(&other), CUDNN_STATUS_NOT_INITIALIZED);
    EXPECT_EQ(convolution.execute(handle, {1, 2, 3}, memory->data()), CUDNN_STATUS_BAD_PARAM);
  }).join();
  device->synchronize();
}

}  // namespace
}  // namespace shardwright::internal
