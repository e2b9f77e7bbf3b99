#include "kernels/cpu/host_compiler.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <vector>

#include "core/base/error.h"
#include "kernels/cache.h"

namespace shardwright::internal {
namespace {

// Nothing here changes a value. Without contraction, an expression gives the same bits whatever it
// is fused with, and in a vector loop as in its tail.
constexpr std::array kFlags = {
    "-O3",
    "-march=native",
#ifdef __x86_64__
    "-mprefer-vector-width=512",
#endif
    "-fopenmp-simd",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fPIC",
    "-pipe",
};

std::string read_all(int file) {
  std::string text;
  std::array<char, 4096> chunk;
  while (true) {
    const ssize_t count = read(file, chunk.data(), chunk.size());
    if (count > 0) text.append(chunk.data(), count);
    if (count == 0 || (count < 0 && errno != EINTR)) return text;
  }
}

// Returns all that the compiler prints.
std::string run_compiler(const std::vector<std::string>& command,
                         std::vector<std::string> arguments) {
  const std::string& program = command.front();
  arguments.insert(arguments.begin(), command.begin(), command.end());
  std::vector<char*> words;
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);

  std::array<int, 2> ends{-1, -1};
  int cause = pipe2(ends.data(), O_CLOEXEC) == 0 ? 0 : errno;
  pid_t child = 0;
  std::string output;
  if (cause == 0) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    cause = posix_spawnp(&child, program.c_str(), &actions, nullptr, words.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    output = read_all(ends[0]);
    close(ends[0]);
  }
  if (cause != 0) {
    throw Error(fmt::format(
        "Cannot run the C compiler \"{}\": {}. CPU kernels are compiled when a job starts: install "
        "gcc, or name a compiler in SHARDWRIGHT_CC.",
        program, std::generic_category().message(cause)));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0) {
    throw Error(fmt::format("The C compiler \"{}\" failed:\n{:.2000}", program, output));
  }
  return output;
}

}  // namespace

HostCompiler::HostCompiler() {
  const char* named = std::getenv("SHARDWRIGHT_CC");
  command_.emplace_back(named != nullptr && *named != '\0' ? named : "cc");
  command_.insert(command_.end(), kFlags.begin(), kFlags.end());
  // The predefined macros hold the version, and each instruction set that -march=native enables.
  const std::string macros = run_compiler(command_, {"-dM", "-E", "-x", "c", "/dev/null"});
  // GCC would move a math call under the select that uses it, and then not vectorise the loop.
  // Nor would it vectorise a chain of selects, as in a max pool, after merging their conditions.
  if (macros.find("__clang__") == std::string::npos)
    command_.insert(command_.end(), {"-fno-tree-sink", "-fno-tree-pre"});
  identity_ = fmt::format("{}\n{}", fmt::join(command_, " "), macros);
}

std::string HostCompiler::version() const {
  const std::string text = run_compiler({command_.front()}, {"--version"});
  return text.substr(0, text.find('\n'));
}

std::filesystem::path HostCompiler::compile(const std::string& source) const {
  return cached_file(identity_ + source, ".so", [&](const std::filesystem::path& library) {
    const std::string file = library.string() + ".c";
    if (!(std::ofstream(file) << source << std::flush)) {
      throw Error(fmt::format("Cannot write {} in the kernel cache: {}.", file,
                              std::generic_category().message(errno)));
    }
    run_compiler(command_, {"-shared", "-o", library.string(), file, "-lm"});
  });
}

}  // namespace shardwright::internal
