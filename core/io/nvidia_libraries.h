// Finds NVIDIA's libraries for the modules that link them.
//
// Many GPU hosts have cuDNN and NCCL, or all of CUDA, only as pip packages, where the dynamic
// loader never looks. But the loader takes a library that is already loaded for any request of the
// same name. So each library that a module needs is loaded here first, by its full path. It is the
// first of these that is new enough and loads:
//
//   1. one in $LD_LIBRARY_PATH;
//   2. in a Python process, one in that Python's packages, since PyTorch would need the same one;
//   3. one where the build found it, or in the system's folders;
//   4. one in the packages of the Python that started this process, or of another at hand.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace shardwright::internal {

// Throws an Error that names a library that cannot be loaded, and where it was looked for.
void load_nvidia_libraries_of(const std::filesystem::path& module);

// The libraries loaded so far, as {"libcudnn.so.9", "9.19.0 at /usr/lib/libcudnn.so.9"}.
std::map<std::string, std::string> describe_nvidia_libraries();

// Folders that may hold pip's `nvidia` folder.
struct PythonPackages {
  std::vector<std::string> folders;
  bool run_here = false;  // Whether this process is that Python, and not one that it started.
};
void set_python_packages(PythonPackages packages);
PythonPackages python_packages();

}  // namespace shardwright::internal
