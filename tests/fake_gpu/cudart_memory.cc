// The runtime's memory and copies.
//
// A device address lies in a range that is never mapped, so the host faults if it touches one. The
// bytes are at a fixed distance from it, in a second range. No address is used twice, and each
// allocation ends at an unmapped page, so a kernel faults on an overrun or after a cudaFree.
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/fake_gpu/cudart.h"

namespace fake_gpu {
namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

constexpr size_t kRangeBytes = size_t{1} << 42;
constexpr size_t kAlignment = 256;  // All that cudaMalloc promises.
constexpr size_t kGuardBytes = size_t{1} << 20;
constexpr size_t kJunkFileBytes = size_t{4} << 20;

struct Allocation {
  size_t bytes = 0;
  std::shared_ptr<void> share;  // Of its GPU's memory. Pinned memory has none.
};

struct Memory {
  std::recursive_mutex mutex;
  std::byte* range = nullptr;
  size_t range_used = kGuardBytes;
  // Allocations map it copy-on-write, so that only the pages that are written cost the host memory.
  int junk_file = -1;
  std::map<const std::byte*, Allocation> allocations;
  std::map<int, size_t> taken;  // Of each GPU.
  struct sigaction earlier_handler = {};
};

// Never destroyed, since work may run while the process exits.
Memory& memory = *new Memory;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
size_t whole_pages(size_t bytes) { return round_up(bytes, getpagesize()); }

bool is_device_address(const void* address) {
  return memory.range != nullptr && address >= memory.range && address < memory.range + kRangeBytes;
}

void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  if (running_work() != nullptr)
    undefined_behaviour(fmt::format("{} went outside its memory", running_work()));
  if (is_device_address(fault->si_addr)) undefined_behaviour("the host touched device memory");
  // The instruction faults again, and the process ends as it would have.
  sigaction(SIGSEGV, &memory.earlier_handler, nullptr);
}

void* map_or_end(void* at, size_t bytes, int protection, int flags, int file) {
  void* mapped = mmap(at, bytes, protection, flags | MAP_NORESERVE, file, 0);
  if (mapped == MAP_FAILED) undefined_behaviour(fmt::format("mmap: {}", std::strerror(errno)));
  return mapped;
}

void reserve_ranges() {
  memory.range = static_cast<std::byte*>(
      map_or_end(nullptr, 2 * kRangeBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
  std::vector<std::byte> junk(kJunkFileBytes);
  fill_with_junk(junk.data(), junk.size());
  memory.junk_file = memfd_create("junk", MFD_CLOEXEC);
  if (write(memory.junk_file, junk.data(), junk.size()) != std::ssize(junk))
    undefined_behaviour(fmt::format("memfd: {}", std::strerror(errno)));
  struct sigaction handler = {};
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &memory.earlier_handler);
}

// The allocation that holds all of these bytes, or null.
const Allocation* find_allocation(const void* address, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  auto found = memory.allocations.upper_bound(first);
  if (found == memory.allocations.begin()) return nullptr;
  --found;
  return first + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

// Freeing waits for the device, as in CUDA.
cudaError_t prepare_to_free(const char* call, void* address, bool on_device) {
  FAKE_GPU_TRY(need_current_device(call));
  FAKE_GPU_TRY(need_no_capture(call));
  wait_for_all();
  const Lock lock(memory.mutex);
  const bool is_known = memory.allocations.contains(static_cast<std::byte*>(address));
  if (is_known && is_device_address(address) == on_device) return cudaSuccess;
  return fail(cudaErrorInvalidValue, fmt::format("{} of what its twin did not allocate", call));
}

cudaError_t check_end_of_copy(const void* address, size_t bytes, bool on_device,
                              cudaStream_t stream) {
  if (is_device_address(address) != on_device)
    return fail(cudaErrorInvalidValue, "a copy's kind does not match its pointers");
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  FAKE_GPU_TRY(cudaStreamIsCapturing(stream, &capture));
  const Lock lock(memory.mutex);
  if (find_allocation(address, bytes) != nullptr) return cudaSuccess;
  if (on_device || find_allocation(address, 1) != nullptr)
    return fail(cudaErrorInvalidValue, "a copy goes outside its allocation");
  // A graph would keep the pointer, and a copy of pageable memory may wait for the stream.
  if (capture != cudaStreamCaptureStatusNone) return need_no_capture("a copy of pageable memory");
  return cudaSuccess;
}

}  // namespace

void fill_with_junk(std::byte* to, size_t bytes) {
  constexpr std::array kJunk = {std::byte{0xf1}, std::byte{0xff}};
  for (size_t i = 0; i < bytes; ++i) to[i] = kJunk[i % kJunk.size()];
}

std::byte* device_bytes(const void* address, size_t bytes, std::string_view what) {
  const Lock lock(memory.mutex);
  if (!is_device_address(address) || find_allocation(address, bytes) == nullptr)
    undefined_behaviour(fmt::format("{}: its {} bytes lie in no device allocation", what, bytes));
  return static_cast<std::byte*>(const_cast<void*>(address)) + kRangeBytes;
}

void* kernel_pointer(void* address) {
  if (is_device_address(address)) return static_cast<std::byte*>(address) + kRangeBytes;
  const Lock lock(memory.mutex);
  if (address == nullptr || find_allocation(address, 0) != nullptr) return address;
  undefined_behaviour(fmt::format("{} was given pageable host memory", running_work()));
}

std::shared_ptr<void> take_memory(size_t bytes) {
  const Lock lock(memory.mutex);
  size_t& taken = memory.taken[current_device()];
  if (bytes > model().memory_bytes - taken) return nullptr;
  taken += bytes;
  return {&taken, [bytes](size_t* total) {
            const Lock again(memory.mutex);
            *total -= bytes;
          }};
}

}  // namespace fake_gpu

using namespace fake_gpu;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  FAKE_GPU_TRY(need_current_device("cudaMemGetInfo"));
  const Lock lock(memory.mutex);
  *total = model().memory_bytes;
  *free = *total - memory.taken[current_device()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  FAKE_GPU_TRY(need_current_device("cudaMalloc"));
  FAKE_GPU_TRY(need_no_capture("cudaMalloc"));
  *address = nullptr;
  if (bytes == 0) return cudaSuccess;
  std::shared_ptr<void> share = take_memory(bytes);
  if (!share) return fail(cudaErrorMemoryAllocation, fmt::format("{} bytes are not free", bytes));
  const Lock lock(memory.mutex);
  if (memory.range == nullptr) reserve_ranges();
  std::byte* pages = memory.range + memory.range_used;
  const size_t mapped = whole_pages(bytes);
  memory.range_used += mapped + kGuardBytes;
  if (memory.range_used > kRangeBytes) undefined_behaviour("the device addresses have run out");
  for (size_t at = 0; at < mapped; at += kJunkFileBytes) {
    map_or_end(pages + kRangeBytes + at, std::min(kJunkFileBytes, mapped - at),
               PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, memory.junk_file);
  }
  std::byte* start = pages + mapped - round_up(bytes, kAlignment);
  memory.allocations[start] = {bytes, std::move(share)};
  *address = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (address == nullptr) return cudaSuccess;
  FAKE_GPU_TRY(prepare_to_free("cudaFree", address, /*on_device=*/true));
  const Lock lock(memory.mutex);
  auto* start = static_cast<std::byte*>(address);
  const size_t bytes = memory.allocations.extract(start).mapped().bytes;
  std::byte* pages = start + round_up(bytes, kAlignment) - whole_pages(bytes);
  map_or_end(pages + kRangeBytes, whole_pages(bytes), PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  FAKE_GPU_TRY(need_current_device("cudaMallocHost"));
  FAKE_GPU_TRY(need_no_capture("cudaMallocHost"));
  auto* start =
      static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment)));
  if (start == nullptr) return fail(cudaErrorMemoryAllocation, "the host is out of memory");
  fill_with_junk(start, bytes);
  const Lock lock(memory.mutex);
  memory.allocations[start] = {bytes};
  *address = start;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  if (address == nullptr) return cudaSuccess;
  FAKE_GPU_TRY(prepare_to_free("cudaFreeHost", address, /*on_device=*/false));
  const Lock lock(memory.mutex);
  memory.allocations.erase(static_cast<std::byte*>(address));
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const bool inferred = kind == cudaMemcpyDefault;
  const bool within = kind == cudaMemcpyDeviceToDevice;
  const bool to_device =
      inferred ? is_device_address(to) : within || kind == cudaMemcpyHostToDevice;
  const bool from_device =
      inferred ? is_device_address(from) : within || kind == cudaMemcpyDeviceToHost;
  FAKE_GPU_TRY(check_end_of_copy(to, bytes, to_device, stream));
  FAKE_GPU_TRY(check_end_of_copy(from, bytes, from_device, stream));
  const auto* first = static_cast<const std::byte*>(std::min<const void*>(to, from));
  if (first + bytes > std::max<const void*>(to, from))
    undefined_behaviour("the two ends of a copy overlap");
  return enqueue(stream, "a copy", [=] {
    std::memcpy(to_device ? device_bytes(to, bytes, "a copy's destination") : to,
                from_device ? device_bytes(from, bytes, "a copy's source") : from, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  FAKE_GPU_TRY(check_end_of_copy(to, bytes, /*on_device=*/true, stream));
  return enqueue(stream, "a memset",
                 [=] { std::memset(device_bytes(to, bytes, "a memset"), value, bytes); });
}
