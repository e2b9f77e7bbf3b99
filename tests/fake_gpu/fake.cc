// The settings of the pretend GPUs, and how the stand-ins report.
#include "tests/fake_gpu/fake.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <sstream>

namespace fake_gpu {
namespace {

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
  return items;
}

Model read_model() {
  const std::string name = variable("FAKE_GPU_MODEL", "h100");
  if (name != "h100" && name != "a100")
    undefined_behaviour("FAKE_GPU_MODEL is h100 or a100, not " + name);
  Model card = name == "h100" ? Model{"Fake H100 80GB HBM3", 9, 0, 132, 228 << 10, 85'028'896'768}
                              : Model{"Fake A100-SXM4-80GB", 8, 0, 108, 164 << 10, 85'097'971'712};
  if (const std::string mebibytes = variable("FAKE_GPU_MEMORY_MIB"); !mebibytes.empty())
    card.memory_bytes = std::stoull(mebibytes) << 20;
  return card;
}

// As in CUDA, the list ends at the first entry that names no GPU.
std::vector<int> read_visible_gpus() {
  std::vector<int> all(std::stoi(variable("FAKE_GPUS", "0")));
  std::iota(all.begin(), all.end(), 0);
  if (std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) return all;
  std::vector<int> visible;
  for (const std::string& entry : split_at_commas(variable("CUDA_VISIBLE_DEVICES"))) {
    const auto gpu = std::ranges::find(all, entry, [](int each) { return std::to_string(each); });
    if (gpu == all.end()) break;
    visible.push_back(*gpu);
  }
  return visible;
}

}  // namespace

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

const Model& model() {
  static const Model card = read_model();
  return card;
}

const std::vector<int>& visible_gpus() {
  static const std::vector<int> gpus = read_visible_gpus();
  return gpus;
}

bool is_told_to_refuse(std::string_view what) {
  return std::ranges::count(split_at_commas(variable("FAKE_GPU_REFUSE")), what) > 0;
}

void log(const std::string& line) {
  if (const std::string file = variable("FAKE_GPU_LOG"); !file.empty())
    std::ofstream(file, std::ios::app) << line + "\n";
}

void explain(const std::string& why) { std::fprintf(stderr, "fake GPU: %s\n", why.c_str()); }

void undefined_behaviour(const std::string& what) {
  explain(what);
  _exit(kBrokenRuleStatus);
}

void* real_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (symbol == nullptr) undefined_behaviour(dlerror());
  return symbol;
}

}  // namespace fake_gpu
