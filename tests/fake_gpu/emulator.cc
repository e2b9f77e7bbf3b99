#include "tests/fake_gpu/emulator.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <regex>
#include <vector>

#include "core/base/error.h"
#include "kernels/cache.h"

// GCC would otherwise keep values across a switch in registers that it sees the callee leave alone.
#if __has_cpp_attribute(gnu::noipa)
#define OPAQUE gnu::noipa
#else
#define OPAQUE gnu::noinline
#endif

namespace fake_gpu {
namespace {

using shardwright::Error;

constexpr int kWarp = 32;

// A thread's view of its launch. `kPrelude` declares the same.
struct Context {
  Extents thread, block, threads, blocks;
  void (*barrier)();
  uint64_t (*shuffle)(uint64_t value, int mask);
};
using Run = void (*)(Context*, void* const* parameters);
using Relocate = void (*)(void* const* parameters, void* (*)(void*));

constexpr const char* kPrelude = R"(
struct Dim { unsigned x, y, z; };
struct Context {
  Dim thread, block, threads, blocks;
  void (*barrier)();
  unsigned long (*shuffle)(unsigned long, int);
};
static thread_local Context* context;
#define threadIdx context->thread
#define blockIdx context->block
#define blockDim context->threads
#define gridDim context->blocks
#define __syncthreads context->barrier
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define MATH(name) extern "C" double name(double); extern "C" float name##f(float);
MATH(fabs) MATH(exp) MATH(log) MATH(sqrt) MATH(tanh) MATH(erf) MATH(sin) MATH(cos)
MATH(tan) MATH(atan) MATH(log1p) MATH(expm1) MATH(floor) MATH(ceil) MATH(rint) MATH(trunc)
#define MATH2(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
MATH2(pow) MATH2(atan2) MATH2(fmod) MATH2(copysign)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = context->shuffle(bits, mask);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
namespace emulator {
// Braces, unlike a call, take their arguments in order.
template <typename... Parameters>
struct Invoke {
  Invoke(Parameters... values, void (*kernel)(Parameters...)) { kernel(values...); }
};
template <typename... Parameters>
void invoke(void (*kernel)(Parameters...), void* const* next) {
  Invoke<Parameters...>{*(Parameters*)*next++..., kernel};
}
template <typename T> void relocate_one(T*, void* (*)(void*)) {}
template <typename T> void relocate_one(T** value, void* (*to)(void*)) { *value = (T*)to((void*)*value); }
template <typename... Parameters>
void relocate(void (*)(Parameters...), void* const* next, void* (*to)(void*)) {
  (relocate_one((Parameters*)*next++, to), ...);
}
}
#define EMULATE(entry) \
  extern "C" void run_##entry(Context* c, void* const* parameters) { \
    context = c; \
    emulator::invoke(entry, parameters); \
  } \
  extern "C" void relocate_##entry(void* const* parameters, void* (*to)(void*)) { \
    emulator::relocate(entry, parameters, to); \
  }
)";

bool run_compiler(std::vector<std::string> words) {
  words.insert(words.begin(), "c++");
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  pid_t child = 0;
  int status = 0;
  return posix_spawnp(&child, argv[0], nullptr, nullptr, argv.data(), environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

std::string as_cpp(const std::string& cuda) {
  static const std::regex kEntry(R"(__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\()");
  std::string text = kPrelude + cuda + "\n";
  for (std::sregex_iterator found(cuda.begin(), cuda.end(), kEntry), end; found != end; ++found)
    text += fmt::format("EMULATE({})\n", found->str(1));
  return text;
}

// The threads of a block, as coroutines that are kept from launch to launch. They switch by GCC's
// own setjmp, since swapcontext makes a system call each time.
class Block {
 public:
  static Block& of_this_thread() {
    thread_local const auto block = std::make_unique<Block>();
    return *(running = block.get());
  }

  void launch(Run run, const Extents& grid, const Extents& block, void* const* parameters) {
    context_ = {{}, {}, block, grid, barrier, shuffle};
    run_ = run;
    parameters_ = parameters;
    count_ = size_t{block[0]} * block[1] * block[2];
    if (count_ > threads_.size()) throw Error("a block has over 1024 threads");
    for (uint32_t t = 0; t < count_; ++t) {
      threads_[t].index = {t % block[0], t / block[0] % block[1], t / block[0] / block[1]};
      // A launch that threw may have left it anywhere.
      if (threads_[t].state != State::kDone) start(t);
    }
    Extents& at = context_.block;
    for (at[2] = grid[2]; at[2]-- > 0;) {
      for (at[1] = grid[1]; at[1]-- > 0;) {
        for (at[0] = grid[0]; at[0]-- > 0;) run_block();
      }
    }
  }

 private:
  static constexpr size_t kMostThreads = 1024;
  // Not a power of two, so that the stacks' tops do not share a set of the processor's cache.
  static constexpr size_t kStackBytes = (128 << 10) + 192;
  enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kDone };
  using Place = std::array<void*, 5>;

  struct Thread {
    Place place{};
    State state = State::kReady;
    Extents index{};
    uint64_t offered = 0;
    uint64_t received = 0;
    int mask = 0;
  };

  [[gnu::noinline, noreturn]] static void jump(Place& to) { __builtin_longjmp(to.data(), 1); }

  [[OPAQUE]] static void switch_to(Place& to, Place& from) {
    if (__builtin_setjmp(from.data()) == 0) jump(to);
  }

  static void pause(State state) {
    Block& block = *running;
    block.current_->state = state;
    switch_to(block.scheduler_, block.current_->place);
  }

  static void barrier() { pause(State::kAtBarrier); }

  static uint64_t shuffle(uint64_t value, int mask) {
    Thread& self = *running->current_;
    self.offered = value;
    self.mask = mask;
    pause(State::kAtShuffle);
    return self.received;
  }

  [[noreturn]] static void serve() {
    for (Block& block = *running;;) {
      pause(State::kDone);
      block.run_(&block.context_, block.parameters_);
    }
  }

  // Enters `serve` on the thread's own stack, as far as its first pause.
  [[OPAQUE]] void start(size_t thread) {
    current_ = &threads_[thread];
    ucontext_t first;
    getcontext(&first);
    first.uc_stack.ss_sp = &stacks_[thread * kStackBytes];
    first.uc_stack.ss_size = kStackBytes;
    makecontext(&first, serve, 0);
    if (__builtin_setjmp(scheduler_.data()) == 0) setcontext(&first);
  }

  void run_block() {
    const std::span<Thread> threads = std::span(threads_).first(count_);
    for (Thread& thread : threads) thread.state = State::kReady;
    for (bool waiting = true; waiting;) {
      for (size_t first = 0; first < count_; first += kWarp)
        run_warp(threads.subspan(first, std::min<size_t>(kWarp, count_ - first)));
      waiting = false;
      for (Thread& thread : threads) {
        if (thread.state == State::kDone) continue;
        thread.state = State::kReady;
        waiting = true;
      }
    }
  }

  // Until each of its threads is at a barrier or done.
  void run_warp(std::span<Thread> warp) {
    for (int shuffling = kWarp; shuffling > 0;) {
      shuffling = 0;
      for (Thread& thread : warp) {
        if (thread.state != State::kReady) continue;
        current_ = &thread;
        context_.thread = thread.index;
        switch_to(thread.place, scheduler_);
        shuffling += thread.state == State::kAtShuffle ? 1 : 0;
      }
      if (shuffling % kWarp != 0) throw Error("only a part of a warp reached a shuffle");
      for (int lane = 0; lane < shuffling; ++lane) {
        warp[lane].received = warp[lane ^ warp[lane].mask].offered;
        warp[lane].state = State::kReady;
      }
    }
  }

  static inline thread_local Block* running = nullptr;
  Context context_{};
  Run run_ = nullptr;
  void* const* parameters_ = nullptr;
  size_t count_ = 0;
  std::vector<Thread> threads_ = std::vector<Thread>(kMostThreads);
  Thread* current_ = nullptr;
  // Left uninitialised, so that only the pages in use are touched.
  std::unique_ptr<std::byte[]> stacks_ =
      std::make_unique_for_overwrite<std::byte[]>(kMostThreads * kStackBytes);
  Place scheduler_{};
};

}  // namespace

bool can_emulate() {
  static const bool found = run_compiler({"-fsyntax-only", "-x", "c++", "/dev/null"});
  return found;
}

void EmulatedCode::compile(bool optimise) {
  if (library_ != nullptr && (is_optimised_ || !optimise)) return;
  const std::string text = as_cpp(text_);
  const std::string level = optimise ? "-O1" : "-O0";
  const auto build = [&](const std::filesystem::path& temporary) {
    const std::filesystem::path source = temporary.parent_path() / "kernel.cc";
    std::ofstream(source) << text;
    if (!run_compiler({level, "-shared", "-fPIC", "-w", "-nodefaultlibs", "-ffp-contract=off",
                       "-fsanitize=alignment,bounds,signed-integer-overflow,float-cast-overflow",
                       "-fsanitize-undefined-trap-on-error", source, "-o", temporary, "-lm",
                       "-lc"})) {
      throw Error("this CUDA text does not compile as C++:\n" + text_);
    }
  };
  library_ =
      dlopen(shardwright::internal::cached_file(level + text, ".so", build).c_str(), RTLD_NOW);
  if (library_ == nullptr) throw Error(dlerror());
  is_optimised_ = optimise;
}

void EmulatedCode::launch(const std::string& entry, const Extents& grid, const Extents& block,
                          std::span<void* const> parameters, void* (*relocate)(void*)) {
  constexpr uint64_t kManyThreads = 1 << 16;
  compile(uint64_t{grid[0]} * grid[1] * grid[2] * block[0] * block[1] * block[2] >= kManyThreads);
  const auto run = reinterpret_cast<Run>(dlsym(library_, ("run_" + entry).c_str()));
  if (run == nullptr) throw Error("the emulator found no kernel named " + entry);
  if (relocate != nullptr) {
    reinterpret_cast<Relocate>(dlsym(library_, ("relocate_" + entry).c_str()))(parameters.data(),
                                                                               relocate);
  }
  Block::of_this_thread().launch(run, grid, block, parameters.data());
}

}  // namespace fake_gpu
