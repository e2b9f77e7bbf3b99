// A cubin from the real NVRTC, to which its stand-in has added the source.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fake_gpu {

// What the compiler says of a kernel.
struct KernelFacts {
  std::vector<size_t> parameter_bytes;
  int most_threads = 1024;  // Its __launch_bounds__.
  int registers = 0;        // Of a thread.
  size_t shared_bytes = 0;  // Static.
};

struct Cubin {
  std::string architecture;  // As NVRTC was given it, such as "sm_90".
  std::string source;
  std::map<std::string, KernelFacts> kernels;
};

// What to put after a cubin's last byte. An ELF file may be longer than it says.
std::string cubin_trailer(std::string_view architecture, std::string_view source);

// Nothing, unless the bytes are a cubin with such a trailer.
std::optional<Cubin> read_cubin(std::string_view bytes);

}  // namespace fake_gpu
