// The stand-in for cuDNN's graph API. The real library checks every descriptor, and chooses and
// sizes the engines for `model()`. The handle is ours, and so is execution; see cudnn_graph.h.
//
// $FAKE_GPU_CUDNN_VERSION, such as 91500, is what cudnnGetVersion then reports.
// $FAKE_GPU_CUDNN_COMPILE=1 has the real library also compile the kernels of each execution plan,
// which takes up to a second. Nothing can run them, so by default a plan that would be compiled
// needs only the real library's support check, which also gives the size of its workspace.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <span>

#include "tests/fake_gpu/cudnn_graph.h"
#include "tests/fake_gpu/cudnn_real.h"
#include "tests/fake_gpu/cudnn_sequences.h"

struct cudnnContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

namespace fake_gpu::cudnn {
namespace {

struct Plan {
  std::shared_ptr<const Descriptor> graph;
  std::vector<Operation> operations;
  Engine engine;
  std::string name;
};

// What is known of one of the real library's descriptors.
struct Record : Descriptor {
  // For an engine configuration from the heuristics, and for an execution plan that has one.
  std::shared_ptr<const Descriptor> graph;
  std::optional<Engine> engine;      // For an execution plan.
  std::shared_ptr<const Plan> plan;  // For a finalized execution plan.
};

struct Records {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Record>> by_address;
};

// It is never destroyed, since a caller's static objects may hold descriptors.
Records& records() {
  static auto* const kRecords = new Records;
  return *kRecords;
}

std::shared_ptr<Record> record_of(const void* descriptor) {
  const std::scoped_lock lock(records().mutex);
  const auto found = records().by_address.find(descriptor);
  if (found == records().by_address.end())
    undefined_behaviour("cuDNN was given a descriptor that is null or was destroyed");
  return found->second;
}

template <typename T>
Sizes integers_at(const void* values, int64_t count) {
  return {static_cast<const T*>(values), static_cast<const T*>(values) + count};
}

void remember(Record& record, Attribute name, cudnnBackendAttributeType_t type, int64_t count,
              const void* values) {
  record.types[name] = type;
  switch (type) {
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
      record.children[name].clear();
      for (const void* child : std::span(static_cast<const void* const*>(values), count))
        record.children[name].push_back(record_of(child));
      break;
    case CUDNN_TYPE_FLOAT:
      record.reals[name] = *static_cast<const float*>(values);
      break;
    case CUDNN_TYPE_DOUBLE:
      record.reals[name] = *static_cast<const double*>(values);
      break;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_VOID_PTR:
      record.integers[name] = integers_at<int64_t>(values, count);
      break;
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      record.integers[name] = integers_at<uint8_t>(values, count);
      break;
    default:
      record.integers[name] = integers_at<int32_t>(values, count);
  }
}

// Every graph that is not a convolution is taken for attention.
std::string kind_of(const std::vector<Operation>& operations) {
  return std::ranges::any_of(operations, is_convolution) ? "convolution" : "attention";
}

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

cudnnStatus_t finalize_plan(cudnnBackendDescriptor_t descriptor, Record& record) {
  if (!record.engine)
    return refuse(CUDNN_STATUS_BAD_PARAM, "an execution plan needs an engine from the heuristics");
  const Engine& engine = *record.engine;
  if (!engine.compiled_at_run_time || is_set("FAKE_GPU_CUDNN_COMPILE")) {
    const cudnnStatus_t status = REAL_CUDNN(cudnnBackendFinalize)(descriptor);
    if (status != CUDNN_STATUS_SUCCESS) {
      log("cudnn could not build " + engine.name + ": status " + std::to_string(status));
      return status;
    }
    if (real_integer(descriptor, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) !=
        engine.workspace_bytes)
      undefined_behaviour("a cuDNN plan's workspace is not that of its engine, " + engine.name);
  }
  Plan plan{record.graph, operations_of(*record.graph), engine};
  plan.name = kind_of(plan.operations) + " " + engine.name;
  log("cudnn plan " + plan.name + " workspace " + std::to_string(engine.workspace_bytes) +
      (engine.deterministic ? "" : " nondeterministic") +
      (engine.on_tensor_cores ? " tensor-cores" : ""));
  record.plan = std::make_shared<Plan>(std::move(plan));
  return CUDNN_STATUS_SUCCESS;
}

// One execution of a plan. It owns all that it needs, as a captured launch does.
struct Launch {
  void operator()() {
    const Locate locate = [&](const Tensor& tensor, int64_t skipped, size_t bytes) {
      if (tensor.by_value) return scalars.at(tensor.uid).data();
      return device_bytes(addresses.at(tensor.uid) + skipped, bytes, "a tensor of cuDNN's");
    };
    // Only its offsets say how far a ragged tensor reaches.
    const auto is_whole = [](const Tensor& one) { return !one.is_virtual && !one.ragged_offsets; };
    Memory memory;
    for (const Operation& operation : plan->operations) {
      for (const Tensor& tensor : tensors_of(operation)) {
        if (is_whole(tensor)) memory[tensor.uid] = locate(tensor, 0, reach_of(tensor));
      }
    }
    // A kernel may write its workspace and its results at any time. So one of those that overlaps
    // another operand spoils the answer.
    spoil_workspace();
    for (const Operation& operation : plan->operations) {
      for (const Tensor& output : operation.outputs) {
        if (is_whole(output))
          store(output, std::vector<float>(count_of(output.dims), NAN), memory.at(output.uid));
      }
    }
    if (plan->operations.size() == 1 && is_convolution(plan->operations[0])) {
      convolve(plan->operations[0], memory, plan->engine.on_tensor_cores);
    } else if (has_sequence_lengths(plan->operations)) {
      interpret_sequences(plan->operations, locate);
    } else {
      interpret(plan->operations, memory);
    }
    spoil_workspace();
  }

  void spoil_workspace() const {
    const int64_t bytes = plan->engine.workspace_bytes;
    if (bytes > 0) fill_with_junk(device_bytes(workspace, bytes, "cuDNN's workspace"), bytes);
  }

  std::shared_ptr<const Plan> plan;
  const void* workspace = nullptr;
  std::map<int64_t, const std::byte*> addresses;      // By uid.
  std::map<int64_t, std::vector<std::byte>> scalars;  // Those passed by value.
};

const void* as_pointer(int64_t address) { return std::bit_cast<const void*>(address); }

cudnnStatus_t bind_tensor(const Tensor& tensor, const Descriptor& pack, Launch& launch) {
  const Sizes& uids = pack.integers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const std::string name = "cuDNN's tensor " + std::to_string(tensor.uid);
  const auto found = std::ranges::find(uids, tensor.uid);
  if (found == uids.end())
    return refuse(CUDNN_STATUS_BAD_PARAM, name + " is not in the variant pack");
  const int64_t address =
      pack.integers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(found - uids.begin());
  if (address == 0) return refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, name + " is null");
  if (tensor.by_value) {
    const auto* first = static_cast<const std::byte*>(as_pointer(address));
    launch.scalars[tensor.uid].assign(first, first + reach_of(tensor));
    return CUDNN_STATUS_SUCCESS;
  }
  if (address % tensor.alignment != 0) {
    return refuse(CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER,
                  name + " is not on a multiple of " + std::to_string(tensor.alignment) + " bytes");
  }
  launch.addresses[tensor.uid] = static_cast<const std::byte*>(as_pointer(address));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t bind_operands(const Descriptor& pack, Launch& launch) {
  for (const Operation& operation : launch.plan->operations) {
    for (const Tensor& tensor : tensors_of(operation)) {
      if (tensor.is_virtual) continue;
      const cudnnStatus_t status = bind_tensor(tensor, pack, launch);
      if (status != CUDNN_STATUS_SUCCESS) return status;
    }
  }
  // An engine aligns its workspace itself, and counts the bytes that this may take.
  launch.workspace = as_pointer(pack.integer(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
  if (launch.workspace == nullptr && launch.plan->engine.workspace_bytes > 0)
    return refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "cuDNN's plan needs a workspace");
  return CUDNN_STATUS_SUCCESS;
}

// Gives the engine configurations that the real heuristics found, or none if told to refuse.
cudnnStatus_t get_results(cudnnBackendDescriptor_t heuristics, cudnnBackendAttributeType_t type,
                          int64_t requested, int64_t* count, void* values) {
  int64_t found = 0;
  const cudnnStatus_t status = REAL_CUDNN(cudnnBackendGetAttribute)(
      heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, type, requested, &found, values);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  const auto graph = record_of(heuristics)->children.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)[0];
  if (is_told_to_refuse(kind_of(operations_of(*graph)))) found = 0;
  if (count != nullptr) *count = found;
  for (const void* result : std::span(static_cast<void**>(values), std::min(found, requested)))
    record_of(result)->graph = graph;
  return status;
}

}  // namespace
}  // namespace fake_gpu::cudnn

using namespace fake_gpu;
using namespace fake_gpu::cudnn;

size_t cudnnGetVersion() {
  const char* version = std::getenv("FAKE_GPU_CUDNN_VERSION");
  return version != nullptr ? std::stoul(version) : REAL_CUDNN(cudnnGetVersion)();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (handle == nullptr) return refuse(CUDNN_STATUS_BAD_PARAM, "cudnnCreate was given null");
  if (current_device() < 0)
    return refuse(CUDNN_STATUS_NOT_INITIALIZED, "cudnnCreate: this thread has no current device");
  *handle = new cudnnContext{current_device()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  if (handle == nullptr) return refuse(CUDNN_STATUS_BAD_PARAM, "cudnnSetStream has no handle");
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* streamId) {
  if (handle == nullptr) return refuse(CUDNN_STATUS_BAD_PARAM, "cudnnGetStream has no handle");
  *streamId = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t* descriptor) {
  const cudnnStatus_t status = REAL_CUDNN(cudnnBackendCreateDescriptor)(descriptorType, descriptor);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  const std::scoped_lock lock(records().mutex);
  (records().by_address[*descriptor] = std::make_shared<Record>())->type = descriptorType;
  return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  {
    const std::scoped_lock lock(records().mutex);
    records().by_address.erase(descriptor);
  }
  return REAL_CUDNN(cudnnBackendDestroyDescriptor)(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void* arrayOfElements) {
  // The real library gets the device's properties in place of our handle.
  if (attributeType == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
  const cudnnStatus_t status = REAL_CUDNN(cudnnBackendSetAttribute)(
      descriptor, attributeName, attributeType, elementCount, arrayOfElements);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  const std::shared_ptr<Record> record = record_of(descriptor);
  remember(*record, attributeName, attributeType, elementCount, arrayOfElements);
  if (attributeName == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) {
    const auto configuration = *static_cast<const cudnnBackendDescriptor_t*>(arrayOfElements);
    record->graph = record_of(configuration)->graph;
    if (record->graph) record->engine.emplace(configuration);
  }
  return status;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const std::shared_ptr<Record> record = record_of(descriptor);
  if (record->type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) give_device_properties(descriptor);
  const cudnnStatus_t status = record->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
                                   ? finalize_plan(descriptor, *record)
                                   : REAL_CUDNN(cudnnBackendFinalize)(descriptor);
  record->finalized |= status == CUDNN_STATUS_SUCCESS;
  return status;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t* elementCount,
                                       void* arrayOfElements) {
  if (attributeName == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    return get_results(descriptor, attributeType, requestedElementCount, elementCount,
                       arrayOfElements);
  }
  const std::shared_ptr<const Plan> plan = record_of(descriptor)->plan;
  if (plan && attributeName == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE &&
      attributeType == CUDNN_TYPE_INT64 && requestedElementCount == 1) {
    if (elementCount != nullptr) *elementCount = 1;
    *static_cast<int64_t*>(arrayOfElements) = plan->engine.workspace_bytes;
    return CUDNN_STATUS_SUCCESS;
  }
  return REAL_CUDNN(cudnnBackendGetAttribute)(descriptor, attributeName, attributeType,
                                              requestedElementCount, elementCount, arrayOfElements);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  if (handle == nullptr || handle->device != current_device())
    return refuse(CUDNN_STATUS_BAD_PARAM, "cuDNN's handle is not of this thread's current device");
  Launch launch{record_of(executionPlan)->plan};
  const std::shared_ptr<const Record> pack = record_of(variantPack);
  if (!launch.plan || pack->type != CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR || !pack->finalized) {
    return refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED,
                  "cudnnBackendExecute needs a finalized execution plan and variant pack");
  }
  const cudnnStatus_t status = bind_operands(*pack, launch);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  const std::string name = launch.plan->name;
  log("cudnn execute " + name);
  return enqueue(handle->stream, "cudnn " + name, std::move(launch)) == cudaSuccess
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED_CUDART;
}
