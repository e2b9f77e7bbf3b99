#include "launcher/worker/worker_log.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <fmt/format.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>

#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

constexpr std::string_view kNoteMark = "# ";
constexpr std::streamoff kTailBytes = 2000;

void log_fatal_signal(int signal) {
  const char* text = sigdescr_np(signal);
  char newline = '\n';
  const std::array<iovec, 2> line = {{{const_cast<char*>(text), std::strlen(text)}, {&newline, 1}}};
  [[maybe_unused]] const auto written = writev(STDERR_FILENO, line.data(), line.size());
  raise(signal);
}

}  // namespace

std::filesystem::path rank_log(const std::filesystem::path& directory, int rank) {
  return directory / fmt::format("rank-{}.log", rank);
}

void open_log(const std::filesystem::path& log) {
  const FileHandle file = open_file(log, O_WRONLY | O_CREAT | O_APPEND);
  dup2(file.number(), STDOUT_FILENO);
  dup2(file.number(), STDERR_FILENO);

  struct sigaction action = {};
  action.sa_handler = log_fatal_signal;
  action.sa_flags = SA_RESETHAND;
  for (const int signal :
       {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGXFSZ, SIGXCPU, SIGINT, SIGHUP}) {
    sigaction(signal, &action, nullptr);
  }
}

void note(std::string_view text) {
  std::cerr.clear();  // The disk may have been full.
  std::cerr << fmt::format("{}{:%F %T} {}\n", kNoteMark, fmt::localtime(std::time(nullptr)), text);
}

std::string tail_of(const std::filesystem::path& log, std::streamoff from) {
  std::ifstream file(log, std::ios::ate);
  file.seekg(std::max<std::streamoff>(from, std::streamoff(file.tellg()) - kTailBytes));
  std::string tail;
  for (std::string line; std::getline(file, line);) {
    if (line.find_first_not_of("- \t\r") == std::string::npos) continue;
    tail += (tail.empty() ? "" : "\n") + line;
  }
  return tail;
}

std::string last_error_in(const std::filesystem::path& log) {
  const std::string tail = tail_of(log);
  const std::string line = tail.substr(tail.rfind('\n') + 1);
  return line.starts_with(kNoteMark) || line.starts_with("shardwright: warning: ") ? "" : line;
}

}  // namespace shardwright::internal
