#include "tests/parallel/unlike_devices.h"

#include <deque>
#include <set>

#include "parallel/planned.h"
#include "runtime/exec/local_job.h"
#include "runtime/exec/port_copies.h"
#include "tests/host_device.h"

namespace shardwright::internal {
namespace {

// The same body, with the result of each function from the C library multiplied by `factor`.
Compute with_skewed_functions(const Compute& body, double factor) {
  using enum Code;
  const std::set<Code> library = {kExp, kLog,  kTanh,  kErf,   kSin, kCos,
                                  kTan, kAtan, kLog1p, kExpm1, kPow, kAtan2};
  Compute skewed{.extents = body.extents, .stores = body.stores};
  std::vector<int> ids;
  const auto add = [&](Term term) {
    skewed.terms.push_back(std::move(term));
    return static_cast<int>(skewed.terms.size()) - 1;
  };
  for (Term term : body.terms) {
    for (int& arg : term.args) arg = ids[arg];
    ids.push_back(add(term));
    if (!library.contains(term.code) || term.type != DType::kFloat64) continue;
    const int constant = add({.type = term.type, .real = factor});
    ids.back() = add({kMul, term.type, {ids.back(), constant}});
  }
  for (Store& store : skewed.stores) {
    for (int& subscript : store.at) subscript = ids[subscript];
    store.value = ids[store.value];
  }
  return skewed;
}

// A library's call, whose results are then multiplied by a factor.
class SkewedKernel final : public Kernel {
 public:
  SkewedKernel(const Call& call, std::shared_ptr<Kernel> kernel, double factor)
      : call_(call), kernel_(std::move(kernel)), factor_(factor) {}

  void launch(const Operands& operands) override {
    kernel_->launch(operands);
    for (size_t k = 0; k < call_.outputs.size(); ++k) {
      if (call_.outputs[k].dtype == DType::kFloat64)
        scale(call_.outputs[k], 0, reinterpret_cast<double*>(operands.outputs[k]));
    }
  }

 private:
  void scale(const View& view, size_t dim, double* first) const {
    if (dim == view.shape.size()) {
      *first *= factor_;
      return;
    }
    for (int64_t i = 0; i < view.shape[dim]; ++i)
      scale(view, dim + 1, first + i * view.strides[dim]);
  }

  const Call& call_;
  std::shared_ptr<Kernel> kernel_;
  double factor_;
};

// The reference device, with an error of its own in all that a host's libraries compute.
class UnlikeDevice final : public HostDevice {
 public:
  explicit UnlikeDevice(double factor) : factor_(factor) {}

  // The rank's arena, which is its first allocation.
  std::byte* arena() const { return arena_; }

  std::unique_ptr<Buffer> allocate(int64_t bytes) override {
    std::unique_ptr<Buffer> buffer = HostDevice::allocate(bytes);
    if (arena_ == nullptr) arena_ = buffer->data();
    return buffer;
  }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<const Call*> own;
    for (const Call* call : calls) {
      Call& copy = calls_.emplace_back(*call);
      copy.body = with_skewed_functions(call->body, factor_);
      own.push_back(&copy);
    }
    std::vector<std::shared_ptr<Kernel>> kernels = HostDevice::prepare(own);
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i]->kind != CallKind::kGenerated && own[i]->kind != CallKind::kCopy)
        kernels[i] = std::make_shared<SkewedKernel>(*own[i], kernels[i], factor_);
    }
    return kernels;
  }

 private:
  double factor_;
  std::deque<Call> calls_;
  std::byte* arena_ = nullptr;
};

}  // namespace
}  // namespace shardwright::internal

namespace shardwright::testing {

::testing::AssertionResult keeps_replicas_identical(const Plan& plan, const Arrays& feeds) {
  using internal::PortKind;
  std::vector<internal::UnlikeDevice*> devices;
  internal::LocalJob job(plan, [&] {
    const double factor = 1 + 1e-10 * static_cast<double>(devices.size());
    auto device = std::make_unique<internal::UnlikeDevice>(factor);
    devices.push_back(device.get());
    return device;
  });
  for (int step = 0; step < 3; ++step) job.run(feeds);

  const internal::PlanData& data = *internal::PlanAccess::get(plan).data;
  const auto shard_of = [&](int rank, size_t p) {
    const internal::Port& port = data.stage_of(rank).ports[p];
    const internal::Program& program = data.program_of(rank);
    const internal::TensorType type{port.dtype,
                                    local_shape(port.layout, {rank % data.stage_ranks})};
    std::vector<std::byte> bytes(type.bytes());
    std::byte* buffer = devices[rank]->arena() + program.buffers[program.port_buffers[p]].offset;
    internal::PortCursor(*devices[rank], buffer, port.dtype, program.placement_of(p)).read(bytes);
    return bytes;
  };
  for (int rank = 0; rank < data.ranks(); ++rank) {
    const std::vector<internal::Port>& ports = data.stage_of(rank).ports;
    const int own = rank % data.stage_ranks;
    for (size_t p = 0; p < ports.size(); ++p) {
      if (ports[p].kind != PortKind::kParameter && ports[p].kind != PortKind::kState) continue;
      const auto first = static_cast<int>(rank - own + first_replica(ports[p].layout, own));
      if (std::ranges::equal(shard_of(rank, p), shard_of(first, p))) continue;
      return ::testing::AssertionFailure()
             << "ranks " << first << " and " << rank << " differ in " << ports[p].name << "\n"
             << plan;
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace shardwright::testing
