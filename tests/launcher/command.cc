#include "tests/launcher/command.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

Variables with_out(Variables flags, const fs::path& out) {
  flags["--out"] = out;
  return flags;
}

// A zombie has ended, whether or not this host's init collects it.
bool is_running(pid_t process) {
  std::string stat;
  std::ifstream file("/proc/" + std::to_string(process) + "/stat");
  std::getline(file, stat);
  return !stat.empty() && stat[stat.rfind(')') + 2] != 'Z';
}

}  // namespace

bool eventually(const std::function<bool()>& condition, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

fs::path program() { return running_executable().parent_path() / "shardwright"; }
std::string prose() { return test_data("launcher/prose.txt"); }

Process::Process(const Words& arguments, Variables environment) {
  environment["TMPDIR"] = temporary();
  const FileHandle output = open_file(folder_.path() / "output", O_WRONLY | O_CREAT);
  pid_ = spawn({.arguments = Words{program()} + arguments,
                .environment = environment,
                .output = output.number()});
}

Process::~Process() {
  if (ended()) return;
  const std::vector<pid_t> family = descendants_of(pid_);
  kill(pid_, SIGKILL);
  wait_for_child(pid_);
  all_end(family);
}

bool Process::ended() {
  int status = 0;
  if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return status_.has_value();
}

Outcome Process::wait() {
  eventually([&] { return ended(); });
  const std::string output = file_contents(folder_.path() / "output");
  if (!status_) throw Error("the command hangs, after printing:\n" + output);
  return {*status_, output};
}

Outcome run_command(const Words& arguments, const Variables& environment) {
  return Process(arguments, environment).wait();
}

Json run_for_json(const Words& arguments) {
  const Outcome outcome = run_command(arguments + Words{"--json"});
  if (outcome.status != 0) throw Error("the command failed:\n" + outcome.output);
  return Json::parse(outcome.output);
}

Training::Training(const Variables& flags, const Variables& environment)
    : out_(folder_.path() / "run"), process_(arguments(with_out(flags, out_)), environment) {}

Words Training::arguments(Variables flags) {
  flags.insert({{"--model", "gpt2-mini"},
                {"--data", prose()},
                {"--device", "cpu"},
                {"--global-batch", "12"},
                {"--seq", "8"}});
  Words words = {"train"};
  for (const auto& [flag, value] : flags) {
    words.push_back(flag);
    if (!value.empty()) words.push_back(value);
  }
  return words;
}

Training& Training::wait_for_step(size_t step) {
  eventually([&] { return metrics().size() >= step || process_.ended(); });
  if (metrics().size() < step) throw Error("the job ended early:\n" + process_.wait().output);
  return *this;
}

Training& Training::finish() {
  const Outcome outcome = process_.wait();
  if (outcome.status != 0) throw Error("the job failed:\n" + outcome.output);
  return *this;
}

std::vector<Json> Training::metrics() const {
  std::vector<Json> lines;
  std::ifstream file(out_ / "metrics.jsonl");
  for (std::string line; std::getline(file, line) && !file.eof();) {
    lines.push_back(Json::parse(line));
  }
  return lines;
}

Json Training::status() const { return run_for_json({"status", out_}); }

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::vector<pid_t> family = children_of(ancestor);
  for (size_t i = 0; i < family.size(); ++i) {
    for (const pid_t child : children_of(family[i])) family.push_back(child);
  }
  return family;
}

bool all_end(const std::vector<pid_t>& processes) {
  return eventually([&] { return std::none_of(processes.begin(), processes.end(), is_running); },
                    std::chrono::seconds(10));
}

}  // namespace shardwright::internal
