#include "tests/cuda/harness.h"

#include <cmath>
#include <functional>
#include <random>
#include <utility>

#include "core/base/promotion.h"
#include "core/ops/convolution_sizes.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/cuda/source.h"
#include "kernels/devices.h"
#include "kernels/fuse/views.h"
#include "kernels/library/attention.h"
#include "tests/cuda/emulator.h"
#include "tests/host_device.h"

namespace shardwright::internal {
namespace {

Array gather(const View& view, const std::byte* from) {
  Array array(view.dtype, view.shape);
  copy_strided(view.shape, size_of(view.dtype), from, view.strides, array.bytes().data(),
               dense_strides(view.shape));
  return array;
}

// The CPU's kernels take no 16-bit floats, and its attention takes only int64.
DType cpu_type(const Call& call, DType dtype) {
  const bool attends = call.kind == kAttentionCall || call.kind == kAttentionGradCall;
  return attends && is_integer(dtype) ? DType::kInt64 : widen(dtype);
}

// Runs a library call on dense copies of its operands, none of them in a 16-bit float.
class Widened final : public Kernel {
 public:
  Widened(const Call& call, Device& cpu) : call_(call), wide_(call) {
    int buffer = 0;
    for (std::vector<View>* views : {&wide_.inputs, &wide_.outputs}) {
      for (View& view : *views)
        view = dense_view(buffer++, {cpu_type(call, view.dtype), view.shape});
    }
    if (call.kind == CallKind("convolve")) copy_channels_last();
    kernel_ = cpu.prepare(std::vector<const Call*>{&wide_})[0];
  }

  void launch(const Operands& operands) override {
    Operands wide{.arguments = operands.arguments};
    const std::vector<Array> inputs = widen(call_.inputs, operands.inputs, wide.inputs);
    const std::vector<Array> outputs = widen(call_.outputs, operands.outputs, wide.outputs);
    kernel_->launch(wide);
    for (size_t k = 0; k < outputs.size(); ++k) {
      const View& view = call_.outputs[k];
      copy_strided(view.shape, size_of(view.dtype), outputs[k].cast(view.dtype).bytes().data(),
                   dense_strides(view.shape), operands.outputs[k], view.strides);
    }
  }

 private:
  // The copies are row-major, so they are made from views whose last dimension is the channels.
  void copy_channels_last() {
    for (const auto side : {&Call::inputs, &Call::outputs}) {
      for (View& view : call_.*side)
        view = fuse::pick(view, channels_last_order(view.shape.size()));
      for (View& view : wide_.*side) view.strides = channels_last_strides(view.shape);
    }
  }

  std::vector<Array> widen(const std::vector<View>& views, const std::vector<std::byte*>& from,
                           std::vector<std::byte*>& to) const {
    std::vector<Array> arrays;
    for (size_t k = 0; k < views.size(); ++k) {
      arrays.push_back(gather(views[k], from[k]).cast(cpu_type(call_, views[k].dtype)));
      to.push_back(arrays.back().bytes().data());
    }
    return arrays;
  }

  Call call_;
  Call wide_;
  std::shared_ptr<Kernel> kernel_;
};

class Interpreted final : public Kernel {
 public:
  explicit Interpreted(const Call& call) : call_(call) {}
  void launch(const Operands& operands) override { interpret(call_, DeviceKind::kCuda, operands); }

 private:
  const Call& call_;
};

struct Tape final : Kernel {
  void launch(const Operands& /*operands*/) override {
    for (const auto& [kernel, operands] : launches) kernel->launch(operands);
  }

  std::vector<std::pair<Kernel*, Operands>> launches;
};

class Recordable final : public Kernel {
 public:
  Recordable(std::shared_ptr<Kernel> kernel, const std::shared_ptr<Tape>& tape)
      : kernel_(std::move(kernel)), tape_(tape) {}

  void launch(const Operands& operands) override {
    if (!tape_) return kernel_->launch(operands);
    tape_->launches.emplace_back(kernel_.get(), operands);
  }

 private:
  std::shared_ptr<Kernel> kernel_;
  const std::shared_ptr<Tape>& tape_;
};

class StandIn final : public HostDevice {
 public:
  explicit StandIn(Runner runner) : runner_(runner) {}

  DeviceKind kind() const override { return DeviceKind::kCuda; }

  // As on a GPU, a recording has the operands of the time when it was made.
  std::shared_ptr<Kernel> record(const std::function<void()>& launches) override {
    tape_ = std::make_shared<Tape>();
    launches();
    return std::exchange(tape_, nullptr);
  }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<std::shared_ptr<Kernel>> kernels(calls.size());
    ThreadPool(runner_ == Runner::kEmulator ? 2 : 1).run(std::ssize(calls), [&](int64_t i, int) {
      kernels[i] = std::make_shared<Recordable>(make_kernel(*calls[i]), tape_);
    });
    return kernels;
  }

 private:
  std::shared_ptr<Kernel> make_kernel(const Call& call) {
    if (runner_ == Runner::kEmulator && has_cuda_source(call)) return emulate(call);
    if (call.kind != CallKind::kGenerated) return std::make_shared<Widened>(call, reference());
    if (runner_ == Runner::kInterpreter) return std::make_shared<Interpreted>(call);
    return reference().prepare(std::vector{&call})[0];
  }

  Runner runner_;
  std::shared_ptr<Tape> tape_;  // While recording.
};

}  // namespace

std::unique_ptr<Device> make_device(Runner runner) {
  if (runner == Runner::kGpu) return make_cuda_device(0);
  return std::make_unique<StandIn>(runner);
}

void OnRunner::SetUp() {
  if (GetParam() == Runner::kGpu && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  if (GetParam() == Runner::kEmulator && !can_emulate()) GTEST_SKIP() << "no C++ compiler";
}

std::string runner_name(const ::testing::TestParamInfo<Runner>& info) {
  return std::array{"Reference", "Interpreter", "Emulator", "Gpu"}[static_cast<int>(info.param)];
}

Contents random_contents(const Call& call, double low) {
  std::map<int, TensorType> types;
  for (const std::vector<View>* views : {&call.inputs, &call.outputs}) {
    for (const View& view : *views) {
      TensorType& type = types.try_emplace(view.buffer, TensorType{view.dtype, {0}}).first->second;
      type.shape[0] = std::max(type.shape[0], reach(view) / size_of(type.dtype));
    }
  }
  // A prime number of values, repeated, fills a large table quickly.
  constexpr int64_t kPeriod = 10007;
  std::mt19937 random(1);
  std::uniform_real_distribution<double> real(low, 1);
  Contents contents;
  for (const auto& [buffer, type] : types) {
    Array period(type.dtype, {std::min(kPeriod, type.shape[0])});
    for (int64_t i = 0; i < period.size(); ++i) {
      const double whole = type.dtype == DType::kBool ? 1 : static_cast<double>(random() % 200);
      period.set(i, is_float(type.dtype) ? real(random) : whole);
    }
    const std::span<std::byte> all = (contents[buffer] = Array(type.dtype, type.shape)).bytes();
    for (size_t at = 0; at < all.size(); at += period.bytes().size()) {
      std::copy_n(period.bytes().data(), std::min(period.bytes().size(), all.size() - at),
                  &all[at]);
    }
  }
  return contents;
}

Contents run_call(Runner runner, const Call& call, Contents contents, int64_t argument) {
  const std::unique_ptr<Device> device = make_device(runner);
  return run_kernel(*device, *device->prepare(std::vector{&call})[0], call, std::move(contents),
                    argument);
}

Contents run_kernel(Device& device, Kernel& kernel, const Call& call, Contents contents,
                    int64_t argument) {
  std::map<int, std::unique_ptr<Buffer>> buffers;
  for (const auto& [number, array] : contents) {
    buffers[number] = device.allocate(std::ssize(array.bytes()));
    device.upload(buffers[number]->data(), array.bytes());
  }
  const auto locate = [&](const View& view) {
    return buffers.at(view.buffer)->data() + view.offset * size_of(view.dtype);
  };
  const std::unique_ptr<Buffer> workspace = device.allocate(call.workspace_bytes);
  Operands operands{.arguments = std::vector(call.arguments.size(), argument),
                    .workspace = workspace->data()};
  for (const View& view : call.inputs) operands.inputs.push_back(locate(view));
  for (const View& view : call.outputs) operands.outputs.push_back(locate(view));
  kernel.launch(operands);
  for (const View& view : call.outputs) {
    device.download(contents[view.buffer].bytes(), buffers[view.buffer]->data());
  }
  return contents;
}

double relative_error(const Array& actual, const Array& expected) {
  if (actual.shape() != expected.shape()) return INFINITY;
  double largest = 1e-300;
  double worst = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (std::isinf(expected.get(i)) && actual.get(i) == expected.get(i)) continue;
    const double difference = std::abs(actual.get(i) - expected.get(i));
    if (!std::isfinite(difference)) return INFINITY;
    largest = std::max(largest, std::abs(expected.get(i)));
    worst = std::max(worst, difference);
  }
  return worst / largest;
}

void expect_like_reference(Runner runner, const Call& call, const Contents& start,
                           double tolerance) {
  const Contents expected = run_call(Runner::kReference, call, start);
  // An exception fails this call alone, and the cases after it still run.
  Contents actual;
  ASSERT_NO_THROW(actual = run_call(runner, call, start)) << describe(call);
  for (const View& view : call.outputs) {
    EXPECT_LE(relative_error(actual.at(view.buffer), expected.at(view.buffer)), tolerance)
        << "buffer " << view.buffer << " of " << describe(call);
  }
}

}  // namespace shardwright::internal
