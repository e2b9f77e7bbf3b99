// What it costs a rank to open a checkpoint and read its share, as the checkpoint grows.
//
// Each checkpoint has 100 tensors, of which every rank holds one piece of 64 floats. Each
// measurement is a new process, which plays one rank.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <iostream>

#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr int kTensors = 100;
constexpr int64_t kWidth = 64;
constexpr int kSamples = 41;

std::string name_of_tensor(int number) { return fmt::format("blocks.{}.mlp.up.weight", number); }

Box share_of(int rank) { return {{rank, rank + 1}, {0, kWidth}}; }

// Processor time, the kernel's included.
double seconds_since(std::clock_t start) {
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

double status_kib(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) return std::stod(line.substr(field.size()));
  }
  throw Error("/proc/self/status has no " + field);
}

// Returns the seconds that the commit took.
double save(const fs::path& folder, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    const Array values(DType::kFloat32, {1, kWidth}, std::vector<double>(kWidth, rank));
    save_rank(folder, rank, [&](const auto& take) {
      for (int tensor = 0; tensor < kTensors; ++tensor)
        take({name_of_tensor(tensor), {ranks, kWidth}, share_of(rank), values});
    });
  }
  const auto start = std::clock();
  commit_checkpoint(folder, ranks, {});
  return seconds_since(start);
}

// Prints the milliseconds that it took, and the KiB by which the process grew.
void play_rank(const fs::path& folder, int rank) {
  const double before = status_kib("VmRSS:");
  const auto start = std::clock();
  Checkpoint checkpoint(folder);
  checkpoint.require_finite({});
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    if (checkpoint.read(name_of_tensor(tensor), share_of(rank)).get(0) != rank)
      throw Error("a rank has read another's share");
  }
  const double took = seconds_since(start);
  std::cout << took * 1000 << ' ' << std::max(status_kib("VmHWM:"), status_kib("VmRSS:")) - before
            << '\n';
}

struct Size {
  int ranks = 0;
  double commit_seconds = 0;
  std::vector<double> ms;
  std::vector<double> kib;
};

void sample(const fs::path& folder, int rank, Size& size) {
  const std::string command = fmt::format(
      "'{}' '{}' {}", fs::read_symlink("/proc/self/exe").string(), folder.string(), rank);
  const std::unique_ptr<FILE, int (*)(FILE*)> child(popen(command.c_str(), "r"), pclose);
  if (!child ||
      fscanf(child.get(), "%lf %lf", &size.ms.emplace_back(), &size.kib.emplace_back()) != 2)
    throw Error("a rank has failed");
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void measure(const fs::path& scratch) {
  if (!fs::create_directory(scratch)) throw Error("the folder must be a new one");
  std::vector<Size> sizes = {{.ranks = 100}, {.ranks = 1000}, {.ranks = 10000}};
  const auto folder = [&](const Size& size) { return scratch / std::to_string(size.ranks); };
  for (Size& size : sizes) size.commit_seconds = save(folder(size), size.ranks);
  // The sizes take turns, so that a busy moment slows them all.
  for (int i = 0; i < kSamples; ++i) {
    for (Size& size : sizes) sample(folder(size), i * size.ranks / kSamples, size);
  }
  std::cout
      << "| Pieces | A rank's time, ms | Its memory, KiB | The commit, s |\n|---|---|---|---|\n";
  for (const Size& size : sizes) {
    std::cout << fmt::format("| {} | {:.2f} | {:.0f} | {:.2f} |\n", size.ranks * kTensors,
                             median(size.ms), median(size.kib), size.commit_seconds);
  }
  fs::remove_all(scratch);
}

}  // namespace
}  // namespace shardwright::internal

int main(int argc, char** argv) {
  if (argc == 2) {
    shardwright::internal::measure(argv[1]);
  } else if (argc == 3) {
    shardwright::internal::play_rank(argv[1], std::stoi(argv[2]));
  } else {
    std::cerr << "usage: checkpoints NEW_FOLDER\n";
    return 2;
  }
}
