// The CUDA device: copies to and from the host, and who runs each call.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "kernels/cuda/fallback.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/module.h"
#include "kernels/cuda/source.h"
#include "kernels/table.h"

namespace shardwright::internal {
namespace {

// Holds a step's feeds, so that uploading them waits for nothing.
constexpr size_t kStagingBytes = size_t{16} << 20;

// A library call without what its set-up does not depend on, so that the layers share one.
Call signature_of(Call call) {
  call.name.clear();
  for (std::vector<View>* views : {&call.inputs, &call.outputs}) {
    for (View& view : *views) {
      view.buffer = 0;
      view.offset %= kBufferAlignment;
    }
  }
  return call;
}

// Such as "matmul of float32[1, 8, 4], float32[1, 4, 2]".
std::string shapes_of(const Call& call) {
  std::vector<std::string> types;
  for (const View& view : call.inputs) types.push_back(describe({view.dtype, view.shape}));
  return fmt::format("{} of {}", describe(call.kind), fmt::join(types, ", "));
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) : gpu_(ordinal) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kStagingBytes), "pin host memory");
    staging_.reset(static_cast<std::byte*>(memory));
  }

  DeviceKind kind() const override { return DeviceKind::kCuda; }
  std::unique_ptr<Buffer> allocate(int64_t bytes) override { return gpu_.allocate(bytes); }

  std::vector<std::shared_ptr<Kernel>> prepare(std::span<const Call* const> calls) override {
    std::vector<const Call*> to_compile;
    std::copy_if(calls.begin(), calls.end(), std::back_inserter(to_compile),
                 [](const Call* call) { return has_cuda_source(*call); });
    const std::vector<std::shared_ptr<Kernel>> compiled = prepare_compiled(gpu_, to_compile);
    auto next = compiled.begin();
    std::vector<std::shared_ptr<Kernel>> kernels;
    for (const Call* call : calls) {
      kernels.push_back(has_cuda_source(*call) ? *next++ : library_kernel(*call));
    }
    return kernels;
  }

  void upload(std::byte* to, std::span<const std::byte> from) override {
    for (size_t at = 0; at < from.size(); at += kStagingBytes) {
      const std::span<std::byte> piece = stage(from.size() - at);
      std::memcpy(piece.data(), from.data() + at, piece.size());
      check(cudaMemcpyAsync(to + at, piece.data(), piece.size(), cudaMemcpyHostToDevice,
                            gpu_.stream()),
            "copy to its GPU");
    }
  }

  // Through pinned memory too, because a copy to any other blocks where no abort can reach it.
  void download(std::span<std::byte> to, const std::byte* from) override {
    if (to.empty()) synchronize();
    for (size_t at = 0; at < to.size(); at += kStagingBytes) {
      const std::span<std::byte> piece = stage(to.size() - at);
      check(cudaMemcpyAsync(piece.data(), from + at, piece.size(), cudaMemcpyDeviceToHost,
                            gpu_.stream()),
            "copy from its GPU");
      synchronize();
      std::memcpy(to.data() + at, piece.data(), piece.size());
    }
  }

  void synchronize() override {
    gpu_.synchronize();
    staged_ = 0;
  }

  void mark_time() override { gpu_.mark_time(); }
  std::vector<double> take_intervals() override { return gpu_.take_intervals(); }

  void before_timing(const std::function<void()>& prepare) override { gpu_.before_timing(prepare); }

  // The pattern crosses the bus once, and is then doubled on the GPU.
  void fill(std::byte* to, size_t bytes, std::span<const std::byte> pattern) override {
    upload(to, pattern.first(std::min(bytes, pattern.size())));
    for (size_t done = pattern.size(); done < bytes; done *= 2) {
      check(cudaMemcpyAsync(to + done, to, std::min(done, bytes - done), cudaMemcpyDeviceToDevice,
                            gpu_.stream()),
            "copy within its GPU");
    }
  }

  std::shared_ptr<Kernel> record(const std::function<void()>& launches) override {
    const char* wanted = std::getenv("SHARDWRIGHT_CUDA_GRAPHS");
    return wanted != nullptr && std::string_view(wanted) == "0" ? nullptr
                                                                : record_graph(gpu_, launches);
  }

  NativeStream native_stream() override { return {gpu_.ordinal(), gpu_.stream()}; }
  void watch(const std::function<void()>& check) override { gpu_.watch(check); }

 private:
  // Pinned memory that no queued copy uses, for as much of `bytes` as can ever fit.
  std::span<std::byte> stage(size_t bytes) {
    bytes = std::min(bytes, kStagingBytes);
    if (staged_ + bytes > kStagingBytes) synchronize();
    staged_ += bytes;
    return {staging_.get() + staged_ - bytes, bytes};
  }

  std::shared_ptr<Kernel> library_kernel(const Call& call) {
    const VendorEntry* entry = find_entry(vendor_kernels(), call.kind);
    if (entry == nullptr) {
      throw Error(fmt::format("cannot prepare {}: a GPU has no kernel for a {} call",
                              describe(call), describe(call.kind)));
    }
    if (!entry->shares_kernels) return library_for(*entry).prepare(call);
    const Call signature = signature_of(call);
    for (const auto& [known, kernel] : library_kernels_) {
      if (known == signature) return kernel;
    }
    try {
      library_kernels_.emplace_back(signature,
                                    prepare_or_fall_back(library_for(*entry), call, signature));
    } catch (const Error& error) {
      throw Error(fmt::format("cannot prepare {}: {}", describe(call), error.what()));
    }
    return library_kernels_.back().second;
  }

  std::shared_ptr<Kernel> prepare_or_fall_back(VendorLibrary& library, const Call& call,
                                               const Call& signature) {
    try {
      return library.prepare(signature);
    } catch (const Unsupported& refusal) {
      const Fallback fallback = fall_back(gpu_, library, signature);
      const std::string what = shapes_of(call);
      if (reported_.insert(what + fallback.how).second) {
        fmt::print(stderr, "shardwright: warning: the {}, first in \"{}\", runs {}: {}\n", what,
                   call.name, fallback.how, refusal.what());
      }
      return fallback.kernel;
    }
  }

  VendorLibrary& library_for(const VendorEntry& entry) {
    for (const auto& [open, library] : libraries_) {
      if (open == entry.open) return *library;
    }
    return *libraries_.emplace_back(entry.open, entry.open(gpu_)).second;
  }

  Gpu gpu_;
  Owned<std::byte*, cudaFreeHost> staging_;
  size_t staged_ = 0;
  std::vector<std::pair<decltype(VendorEntry::open), std::unique_ptr<VendorLibrary>>> libraries_;
  std::vector<std::pair<Call, std::shared_ptr<Kernel>>> library_kernels_;
  std::set<std::string> reported_;  // The fallbacks that have had their warning.
};

std::unique_ptr<Device> make_device(int ordinal) { return std::make_unique<CudaDevice>(ordinal); }

}  // namespace

const CudaModule shardwright_cuda_module = {make_device};

}  // namespace shardwright::internal
