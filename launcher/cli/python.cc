#include "launcher/cli/python.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <regex>

#include "core/base/error.h"
#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

// Finds the Python interpreter. The installed package names its own, and a build tree has a virtual
// environment beside it.
std::string python_for(const std::string& what) {
  const auto built = running_executable().parent_path() / "../../.venv/bin/python";
  const std::string program = variable("SHARDWRIGHT_PYTHON")
                                  .value_or(is_there(built) ? built.lexically_normal()
                                                            : find_program("python3").value_or(""));
  const FileHandle quiet = open_file("/dev/null", O_WRONLY);
  if (!is_there(program) ||
      wait_for_child(spawn({.arguments = {program, "-P", "-c", "import shardwright"},
                            .output = quiet.number()})) != 0) {
    throw ValueError(what +
                     " needs the Python package shardwright. Install it, or set SHARDWRIGHT_PYTHON "
                     "to the path of a Python that has it.");
  }
  return program;
}

}  // namespace

bool is_hub_name(const std::string& model) {
  static const std::regex kName(R"((\w[\w.-]*)/\w[\w.-]*)");
  constexpr size_t kLongest = 200;
  std::smatch parts;
  return model.size() <= kLongest && std::regex_match(model, parts, kName) &&
         !is_there(parts.str(1)) && !model.ends_with(".sw") && !model.ends_with(".json");
}

std::filesystem::path fetch_from_hub(const std::string& name, const std::string& revision,
                                     HubFiles wanted) {
  constexpr std::array kWords = {"config", "tokenizer", "weights"};
  const TemporaryFolder folder;
  const std::filesystem::path answer = folder.path() / "answer";
  const std::string python =
      python_for(fmt::format("\"{}\" is no file, and a name on the hub", name));
  const int status = wait_for_child(
      spawn({.arguments = {python, "-P", "-m", "shardwright._hub", name,
                           kWords.at(static_cast<size_t>(wanted)), answer, revision}}));
  if (!is_there(answer))
    throw Error(fmt::format("fetching \"{}\" {}", name, describe_exit(status)));
  const std::string text(MappedFile(answer).bytes());
  if (status != 0) throw ValueError(text);
  return text;
}

void run_in_python(const std::string& command, const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {python_for(command), "-P", "-m", "shardwright._" + command};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  execv(pointers[0], pointers.data());
  throw_errno("cannot run " + words[0]);
}

}  // namespace shardwright::internal
