#include "core/io/nvidia_libraries.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <optional>

#include "core/base/error.h"
#include "core/io/shared_library.h"
#include "core/io/shared_library_file.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;
using Version = std::array<int, 3>;

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
constexpr Version kOldestCudnn = {9, 15, 1};

// A library is too old if it lacks the newest function that the modules call.
struct NewestFunction {
  const char* library;
  const char* name;
  const char* since;
};
constexpr std::array kNewestFunctions = {
    NewestFunction{"libcudart.", "cudaLibraryLoadFromFile", "CUDA 12.8"},
    NewestFunction{"libnccl.", "ncclCommSplit", "NCCL 2.18"}};

struct LoaderState {
  std::mutex mutex;
  PythonPackages packages;
  std::map<std::string, void*> loaded;  // By name.
};

LoaderState& state() {
  static LoaderState once;
  return once;
}

// Whether it is one of NVIDIA's libraries. The driver does not count, since the system has the only
// one that suits its kernel module.
bool is_nvidias(const std::string& name) {
  return std::ranges::any_of(std::array{"libcudart.", "libcublas", "libcudnn", "libcusolver",
                                        "libcusparse", "libnccl.", "libnvrtc", "libnvJitLink."},
                             [&](const char* prefix) { return name.starts_with(prefix); });
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Paths entries_of(const fs::path& folder) {
  std::error_code ignored;
  Paths entries(fs::directory_iterator(folder, ignored), fs::directory_iterator{});
  std::ranges::sort(entries);
  return entries;
}

fs::path path_of(void* library) {
  const link_map* map = nullptr;
  dlinfo(library, RTLD_DI_LINKMAP, &map);
  return map->l_name;
}

// Only a Python knows its search path: it may be a wrapper, or have .pth files.
std::vector<std::string> search_path_of(const std::string& python) {
  if (python.empty()) return {};
  std::string command = "'";
  for (const char letter : python) command += letter == '\'' ? "'\\''" : std::string(1, letter);
  command += "' -c 'import sys; print(\"\\n\".join(sys.path))' </dev/null 2>/dev/null";
  std::string text;
  if (FILE* pipe = popen(command.c_str(), "re")) {
    for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) text += static_cast<char>(letter);
    pclose(pipe);
  }
  return split_list(text, '\n');
}

// The Pythons that the command would use, and the packages that an installed wheel is among.
const std::vector<std::string>& packages_at_hand() {
  static const std::vector<std::string> once = [] {
    std::vector<std::string> folders = search_path_of(environment("SHARDWRIGHT_PYTHON"));
    const fs::path above = installation().parent_path();
    // What is above any other installation, such as a bundle in /tmp, may be anyone's.
    if (is_there(installation() / "__init__.py")) folders.push_back(above);
    const bool is_checkout = is_there(installation() / "python/shardwright");
    for (const fs::path& python : Paths{is_checkout ? above / ".venv/bin/python" : "", "python3"})
      std::ranges::copy(search_path_of(python), std::back_inserter(folders));
    return folders;
  }();
  return once;
}

// Reads the version from the file's real name, as in libcudnn.so.9.1.0, or else from the header
// that pip installs beside it. Asking the library would load it for good.
std::optional<Version> cudnn_version_of(const fs::path& file) {
  Version version = {};
  std::error_code ignored;
  const fs::path real = fs::canonical(file, ignored);
  if (std::sscanf(real.filename().c_str(), "libcudnn.so.%d.%d.%d", version.data(), &version[1],
                  &version[2]) == 3)
    return version;
  std::ifstream header(real.parent_path() / "../include/cudnn_version.h");
  int found = 0;
  for (std::string line; std::getline(header, line);) {
    found += std::sscanf(line.c_str(), "#define CUDNN_MAJOR %d", version.data()) == 1;
    found += std::sscanf(line.c_str(), "#define CUDNN_MINOR %d", &version[1]) == 1;
    found += std::sscanf(line.c_str(), "#define CUDNN_PATCHLEVEL %d", &version[2]) == 1;
  }
  return found == 3 ? std::optional(version) : std::nullopt;
}

// Why a library is too old, or nothing if its file shows no such reason.
std::string why_too_old(const std::string& name, const fs::path& file) {
  if (name.starts_with("libcudnn.")) {
    if (const auto version = cudnn_version_of(file); version && *version < kOldestCudnn) {
      return fmt::format("{} is cuDNN {}, and {} or later is needed", file.string(),
                         fmt::join(*version, "."), fmt::join(kOldestCudnn, "."));
    }
  }
  for (const NewestFunction& function : kNewestFunctions) {
    if (name.starts_with(function.library) && !SharedObject(file).has_symbol(function.name)) {
      return fmt::format("{} lacks {}, which came with {}", file.string(), function.name,
                         function.since);
    }
  }
  return "";
}

// cuDNN and NVRTC load their other parts later, by name. NVRTC has no search path to find its own
// by, and cuDNN would take another release's from $LD_LIBRARY_PATH before those beside it.
void load_parts(const std::string& name, const fs::path& file) {
  const bool is_cudnn = name.starts_with("libcudnn.");
  if (!is_cudnn && !name.starts_with("libnvrtc.")) return;
  const std::string suffix = name.substr(name.find(".so"));
  Paths parts;
  // The other parts link these two.
  if (is_cudnn) parts = {"libcudnn_graph" + suffix, "libcudnn_ops" + suffix};
  for (const fs::path& entry : entries_of(file.parent_path())) {
    const std::string part = entry.filename();
    if (is_cudnn ? part.starts_with("libcudnn_") && part.ends_with(suffix)
                 : part.starts_with("libnvrtc-builtins" + suffix))
      parts.emplace_back(part);
  }
  const std::vector<std::string> path = split_list(environment("LD_LIBRARY_PATH"), ':');
  const auto is_shadowed = [&](const fs::path& part) {
    std::error_code ignored;
    return std::ranges::any_of(path, [&](const fs::path& folder) {
      return is_there(folder / part) && !fs::equivalent(folder, file.parent_path(), ignored);
    });
  };
  // cuDNN's parts are large, so it is left to load those that it needs where it safely can.
  if (is_cudnn && std::ranges::none_of(parts, is_shadowed)) return;
  for (const fs::path& part : parts) {
    if (dlopen(part.c_str(), kFlags | RTLD_NOLOAD) == nullptr)
      dlopen((file.parent_path() / part).c_str(), kFlags);
  }
}

void load_needs_of(const fs::path& file);

// The search for one library.
class LibrarySearch {
 public:
  LibrarySearch(std::string name, Paths linked_folders)
      : name_(std::move(name)), linked_folders_(std::move(linked_folders)) {}

  void* run() {
    if (void* library = dlopen(name_.c_str(), kFlags | RTLD_NOLOAD)) {
      if (const std::string why = why_too_old(name_, path_of(library)); !why.empty()) {
        throw Error(why +
                    ". This process has already loaded it, as importing PyTorch does, and "
                    "cannot hold a second one.");
      }
      return library;
    }
    const PythonPackages& python = state().packages;
    const std::vector<std::string> path = split_list(environment("LD_LIBRARY_PATH"), ':');
    if (try_folders({path.begin(), path.end()}) ||
        (python.run_here && try_packages(python.folders)) || try_folders(linked_folders_) ||
        try_system() || try_packages(python.folders) || try_packages(packages_at_hand()))
      return library_;
    throw Error(fmt::format(
        "found no usable {}. {}Looked in {}, and for pip's nvidia/*/lib in {}. Add its folder to "
        "LD_LIBRARY_PATH, or set SHARDWRIGHT_PYTHON to a Python that has NVIDIA's packages.",
        name_, rejections_, fmt::join(places_, ", "), fmt::join(packages_, ", ")));
  }

 private:
  // Adds a place to a list, and says whether it is new.
  static bool note(std::vector<std::string>& list, const fs::path& place) {
    const std::string text = place.lexically_normal();
    const bool is_new = std::ranges::find(list, text) == list.end();
    if (is_new) list.push_back(text);
    return is_new;
  }

  bool try_file(const fs::path& file) {
    std::error_code error;
    const fs::path real = fs::canonical(file, error);
    if (error || !note(files_, real)) return false;
    std::string why;
    try {
      why = why_too_old(name_, file);
      if (why.empty()) load_needs_of(file);
    } catch (const Error& failure) {
      why = fmt::format("{} cannot be loaded: {}", file.string(), failure.what());
    }
    if (why.empty() && (library_ = dlopen(file.c_str(), kFlags)) != nullptr) return true;
    rejections_ += (why.empty() ? dlerror() : why) + (why.ends_with('.') ? " " : ". ");
    return false;
  }

  bool try_folders(const Paths& folders) {
    return std::ranges::any_of(folders, [&](const fs::path& folder) {
      return note(places_, folder) && try_file(folder / name_);
    });
  }

  // ldconfig's cache has each library's path as a C string.
  bool try_system() {
    note(places_, "the folders that ldconfig knows");
    std::ifstream cache("/etc/ld.so.cache");
    for (std::string text; std::getline(cache, text, '\0');) {
      if (text.starts_with('/') && text.ends_with('/' + name_) && try_file(text)) return true;
    }
    // The loader has a few folders of its own, but would also take a file that has been rejected.
    return rejections_.empty() && (library_ = dlopen(name_.c_str(), kFlags)) != nullptr;
  }

  // CUDA 13's packages share nvidia/cu13/lib. cuDNN, NCCL and each of CUDA 12's have a folder.
  bool try_packages(const std::vector<std::string>& folders) {
    for (const fs::path folder : folders) {
      if (!folder.is_absolute() || !is_there(folder) || !note(packages_, folder)) continue;
      for (const fs::path& package : entries_of(folder / "nvidia")) {
        if (try_file(package / "lib" / name_)) return true;
      }
    }
    return false;
  }

  std::string name_;
  Paths linked_folders_;
  void* library_ = nullptr;
  std::vector<std::string> places_;
  std::vector<std::string> packages_;
  std::vector<std::string> files_;
  std::string rejections_;
};

void load_needs_of(const fs::path& file) {
  const SharedObject object(file);
  for (const std::string& name : object.needed()) {
    if (!is_nvidias(name) || state().loaded.contains(name)) continue;
    void* library = LibrarySearch(name, object.search_path()).run();
    state().loaded[name] = library;
    load_parts(name, path_of(library));
  }
}

// A library's version, or nothing for one that is only another's dependency.
std::string version_of(void* library) {
  const auto has = [&]<typename Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    return function != nullptr;
  };
  Version version = {};
  // A library's handle also finds the symbols of those that it links, so cuSOLVER comes first.
  for (const char* name : {"cusolverGetProperty", "cublasLtGetProperty", "cudnnGetProperty"}) {
    if (int (*property)(int, int*) = nullptr; has(name, property)) {
      for (int part = 0; part < version.size(); ++part) property(part, &version[part]);
      return fmt::to_string(fmt::join(version, "."));
    }
  }
  int number = 0;
  if (int (*get)(int*) = nullptr; has("ncclGetVersion", get) && get(&number) == 0)
    return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  if (int (*get)(int*, int*) = nullptr; has("nvrtcVersion", get) && get(&number, &version[1]) == 0)
    return fmt::format("{}.{}", number, version[1]);
  if (int (*get)(int*) = nullptr; has("cudaRuntimeGetVersion", get) && get(&number) == 0)
    return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  return "";
}

}  // namespace

void load_nvidia_libraries_of(const fs::path& module) {
  const std::lock_guard lock(state().mutex);
  load_needs_of(module);
}

std::map<std::string, std::string> describe_nvidia_libraries() {
  const std::lock_guard lock(state().mutex);
  std::map<std::string, std::string> libraries;
  for (const auto& [name, library] : state().loaded) {
    const std::string version = name.starts_with("libcublas.") ? "" : version_of(library);
    libraries[name] = fmt::format("{}{}at {}", version, version.empty() ? "" : " ",
                                  path_of(library).lexically_normal().string());
  }
  return libraries;
}

void set_python_packages(PythonPackages packages) {
  const std::lock_guard lock(state().mutex);
  state().packages = std::move(packages);
}

PythonPackages python_packages() {
  const std::lock_guard lock(state().mutex);
  return state().packages;
}

}  // namespace shardwright::internal
