#include "kernels/cuda/resources.h"

#include <regex>
#include <sstream>

#include "kernels/cuda/compile.h"

namespace shardwright::internal {

std::map<std::string, Resources> resources_of(const std::string& text, int architecture) {
  static const std::regex kEntry(R"((?:entry function '|\.entry )(\w+))");
  static const std::regex kStack(R"((\d+) bytes stack frame, (\d+) bytes spill stores)");
  static const std::regex kRegisters(R"(Used (\d+) registers)");
  static const std::regex kAccess(R"((?:ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+))");
  const CompilerReport report = compiler_report(text, architecture);
  std::map<std::string, Resources> entries;
  Resources outside;
  Resources* entry = &outside;
  std::istringstream lines(report.log + report.ptx);
  std::smatch match;
  for (std::string line; std::getline(lines, line);) {
    if (std::regex_search(line, match, kEntry)) {
      entry = &entries[match[1]];
    } else if (std::regex_search(line, match, kStack)) {
      entry->stack_bytes += std::stoi(match[1]);
      entry->spilled_bytes += std::stoi(match[2]);
    } else if (std::regex_search(line, match, kRegisters)) {
      entry->registers = std::stoi(match[1]);
    } else if (std::regex_search(line, match, kAccess)) {
      ++entry->accesses[(match[1].matched ? std::stoi(match[1]) : 1) * std::stoi(match[2]) / 8];
    }
  }
  return entries;
}

}  // namespace shardwright::internal
