#include "tests/cuda/emulator.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "core/error.h"
#include "kernels/cache.h"
#include "kernels/cuda/source.h"
#include "tests/files.h"

namespace shardwright::internal {
namespace {

constexpr int kWarp = 32;

// A thread's view of its launch. `kPrelude` declares the same.
struct Context {
  std::array<uint32_t, 3> thread, block, threads, blocks;
  void (*barrier)();
  uint64_t (*shuffle)(uint64_t value, int mask);
};
using Entry = void (*)(Context*, const uint64_t* arguments);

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
template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = context->shuffle(bits, mask);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
template <typename... Parameters>
struct Invoke {
  Invoke(Parameters... values, void (*kernel)(Parameters...)) { kernel(values...); }
};
template <typename... Parameters>
void invoke(void (*kernel)(Parameters...), const unsigned long* next) {
  Invoke<Parameters...>{(Parameters)*next++..., kernel};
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

void* compile_and_load(const CudaSource& source) {
  std::string text = kPrelude + source.text;
  for (const CudaLaunch& launch : source.launches) {
    text += fmt::format(
        "extern \"C\" void run_{0}(Context* c, const unsigned long* arguments) {{\n"
        "  context = c;\n  invoke({0}, arguments);\n}}\n",
        launch.entry);
  }
  const auto file = cached_file(text, ".so", [&](const std::filesystem::path& temporary) {
    const ScratchFolder folder;
    if (!run_compiler({"-shared", "-fPIC", "-w", "-nodefaultlibs",
                       "-fsanitize=alignment,bounds,signed-integer-overflow,float-cast-overflow",
                       "-fsanitize-undefined-trap-on-error", folder.write("kernel.cc", text), "-o",
                       temporary, "-lm", "-lc"})) {
      throw Error("this CUDA text does not compile as C++:\n" + source.text);
    }
  });
  void* library = dlopen(file.c_str(), RTLD_NOW);
  if (library == nullptr) throw Error(dlerror());
  return library;
}

// The threads of a launch, as coroutines, one block at a time.
class Threads {
 public:
  Threads(const CudaLaunch& launch, Entry entry, const uint64_t* arguments)
      : context_{{}, {}, launch.block, launch.grid, barrier, shuffle},
        entry_(entry),
        arguments_(arguments),
        threads_(launch.block[0]),
        stacks_(new std::byte[threads_.size() * kStackBytes]) {
    if (launch.block[0] > 1024 || launch.block[1] * launch.block[2] * launch.grid[2] != 1) {
      throw Error(launch.entry + " has an unsupported shape");
    }
  }

  // Without `cooperate`, no thread may wait for another.
  void run(bool cooperate) {
    running = this;
    for (uint32_t block = 0; block < context_.blocks[0] * context_.blocks[1]; ++block) {
      context_.block = {block % context_.blocks[0], block / context_.blocks[0], 0};
      if (cooperate) {
        run_block();
        continue;
      }
      for (context_.thread[0] = 0; context_.thread[0] < threads_.size(); ++context_.thread[0]) {
        entry_(&context_, arguments_);
      }
    }
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;
  enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kDone };

  struct Thread {
    ucontext_t registers;
    State state;
    uint64_t offered;
    uint64_t received;
    int mask;
  };

  static Thread& self() { return running->threads_[running->context_.thread[0]]; }

  static void pause(State state) {
    self().state = state;
    swapcontext(&self().registers, &running->scheduler_);
  }

  static void barrier() { pause(State::kAtBarrier); }

  static uint64_t shuffle(uint64_t value, int mask) {
    self().offered = value;
    self().mask = mask;
    pause(State::kAtShuffle);
    return self().received;
  }

  static void begin() {
    running->entry_(&running->context_, running->arguments_);
    pause(State::kDone);
  }

  void run_block() {
    for (size_t t = 0; t < threads_.size(); ++t) {
      getcontext(&threads_[t].registers);
      threads_[t].registers.uc_stack.ss_sp = &stacks_[t * kStackBytes];
      threads_[t].registers.uc_stack.ss_size = kStackBytes;
      makecontext(&threads_[t].registers, begin, 0);
      threads_[t].state = State::kReady;
    }
    for (bool waiting = true; waiting;) {
      for (size_t first = 0; first < threads_.size(); first += kWarp) run_warp(first);
      waiting = false;
      for (Thread& thread : threads_) {
        if (thread.state == State::kDone) continue;
        thread.state = State::kReady;
        waiting = true;
      }
    }
  }

  // Until each of its threads is at a barrier or done.
  void run_warp(size_t first) {
    const std::span<Thread> warp =
        std::span(threads_).subspan(first, std::min<size_t>(kWarp, threads_.size() - first));
    for (int shuffling = kWarp; shuffling > 0;) {
      shuffling = 0;
      for (size_t lane = 0; lane < warp.size(); ++lane) {
        if (warp[lane].state != State::kReady) continue;
        context_.thread[0] = first + lane;
        swapcontext(&scheduler_, &warp[lane].registers);
        shuffling += warp[lane].state == State::kAtShuffle ? 1 : 0;
      }
      if (shuffling % kWarp != 0) throw Error("only a part of a warp reached a shuffle");
      for (int lane = 0; lane < shuffling; ++lane) {
        warp[lane].received = warp[lane ^ warp[lane].mask].offered;
        warp[lane].state = State::kReady;
      }
    }
  }

  static inline thread_local Threads* running = nullptr;
  Context context_;
  Entry entry_;
  const uint64_t* arguments_;
  std::vector<Thread> threads_;
  std::unique_ptr<std::byte[]> stacks_;  // NOLINT(modernize-avoid-c-arrays): left untouched.
  ucontext_t scheduler_{};
};

class Emulated final : public Kernel {
 public:
  Emulated(const Call& call, CudaSource source)
      : source_(std::move(source)),
        library_(compile_and_load(source_)),
        scratch_(cuda_scratch_bytes(call), std::byte{0xff}) {}

  void launch(const Operands& operands) override {
    std::vector<std::byte*> pointers = operands.inputs;
    pointers.insert(pointers.end(), operands.outputs.begin(), operands.outputs.end());
    pointers.push_back(scratch_.empty() ? operands.workspace : scratch_.data());
    std::vector<uint64_t> arguments;
    arguments.reserve(pointers.size());
    for (std::byte* pointer : pointers) arguments.push_back(reinterpret_cast<uint64_t>(pointer));
    arguments.insert(arguments.end(), operands.arguments.begin(), operands.arguments.end());
    for (const CudaLaunch& launch : source_.launches) {
      const auto entry = reinterpret_cast<Entry>(dlsym(library_, ("run_" + launch.entry).c_str()));
      Threads(launch, entry, arguments.data()).run(cooperates(launch));
    }
  }

 private:
  bool cooperates(const CudaLaunch& launch) const {
    const size_t begin = source_.text.find(" " + launch.entry + "(");
    const size_t end = source_.text.find("__global__", begin);
    return std::min(source_.text.find("__syncthreads", begin), source_.text.find("__shfl", begin)) <
           end;
  }

  CudaSource source_;
  void* library_;
  std::vector<std::byte> scratch_;
};

}  // namespace

bool can_emulate() {
  static const bool found = run_compiler({"-fsyntax-only", "-x", "c++", "/dev/null"});
  return found;
}

std::shared_ptr<Kernel> emulate(const Call& call) { return emulate(call, cuda_source(call)); }

std::shared_ptr<Kernel> emulate(const Call& call, CudaSource source) {
  return std::make_shared<Emulated>(call, std::move(source));
}

}  // namespace shardwright::internal
