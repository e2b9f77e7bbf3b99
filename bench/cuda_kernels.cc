// Lists what the compiler makes of each kernel of a preset's step on an H100. Needs no GPU.
#include <fmt/format.h>

#include <filesystem>
#include <iostream>
#include <set>

#include "kernels/call_cost.h"
#include "kernels/cuda/compile.h"
#include "kernels/cuda/resources.h"
#include "kernels/cuda/source.h"
#include "models/language_model.h"
#include "parallel/planned.h"

namespace shardwright::internal {
namespace {

constexpr int kHopper = 90;
constexpr std::string_view kRow = "{:40.40} {:18} {:>9} {:>8} {:>7} {:>9} {:>6} {:>7}  {}\n";

void print_call(const Call& call, const CudaSource& source) {
  const std::map<std::string, Resources> entries = resources_of(source.text, kHopper);
  std::string name = call.name;
  std::string mebibytes =
      fmt::format("{:.1f}", static_cast<double>(memory_bytes(call)) / (1 << 20));
  for (const CudaLaunch& launch : source.launches) {
    const Resources& used = entries.at(launch.entry);
    std::string widths;
    for (const auto& [bytes, count] : used.accesses) widths += fmt::format("{}x{} ", count, bytes);
    std::cout << fmt::format(kRow, name, launch.entry, mebibytes, launch.grid[0] * launch.grid[1],
                             launch.block[0], used.registers, used.stack_bytes, used.spilled_bytes,
                             widths);
    name = mebibytes = "";
  }
}

void print_step(const std::string& preset, const std::filesystem::path& folder) {
  const Plan step =
      plan(models::build(models::preset(preset)).loss, {.optimizer = optim::AdamW{},
                                                        .clip_norm = 1,
                                                        .device = DeviceKind::kCuda,
                                                        .precision = Precision::kBf16Mixed});
  std::cout << fmt::format(kRow, preset, "launch", "MiB", "blocks", "threads", "registers", "stack",
                           "spilled", "accesses x bytes");
  const Program& program = PlanAccess::get(step).data->program_of(0);
  std::set<std::string> seen;
  for (const Task& task : program.tasks) {
    for (const Instruction& instruction : task.instructions) {
      const Call& call = program.calls[instruction.call];
      if (task.phase == Phase::kInit || !has_cuda_source(call)) continue;
      const CudaSource source = cuda_source(call);
      if (!seen.insert(source.text).second) continue;
      print_call(call, source);
      if (folder.empty() || memory_bytes(call) < 64 << 20) continue;
      const std::string name = call.name.substr(0, call.name.find(','));
      std::filesystem::copy(
          compile_cubins({source.text}, kHopper).at(source.text),
          folder / fmt::format("{:02} {} {}.cubin", seen.size(), describe(task.phase), name));
    }
  }
}

}  // namespace
}  // namespace shardwright::internal

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: cuda_kernels PRESET [FOLDER], where FOLDER gets those that move 64 MiB or "
                 "more\n";
    return 2;
  }
  shardwright::internal::print_step(argv[1], argc == 3 ? argv[2] : "");
}
