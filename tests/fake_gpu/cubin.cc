#include "tests/fake_gpu/cubin.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <functional>

namespace fake_gpu {
namespace {

constexpr std::string_view kTrailerMark = "\nThe source, for fake GPUs of ";

// The attributes of the .nv.info sections, as `cuobjdump --dump-elf` lists them.
constexpr uint8_t kMaxThreads = 0x05;
constexpr uint8_t kParameter = 0x17;
constexpr uint8_t kRegisterCount = 0x2f;

template <typename T>
T read(std::string_view bytes, size_t at) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(T), at);
  return value;
}

// A record is a format, an attribute and 16 bits. In one format, those count the bytes that follow.
void for_each_record(std::string_view section,
                     const std::function<void(uint8_t attribute, std::string_view)>& take) {
  constexpr uint8_t kSized = 4;
  for (size_t at = 0; at < section.size();) {
    const size_t size = read<uint8_t>(section, at) == kSized ? read<uint16_t>(section, at + 2) : 0;
    take(read<uint8_t>(section, at + 1), section.substr(at + 4, size));
    at += 4 + size;
  }
}

void add_record(KernelFacts& kernel, uint8_t attribute, std::string_view value) {
  if (attribute == kMaxThreads) kernel.most_threads = read<int32_t>(value, 0);
  if (attribute != kParameter) return;
  const size_t ordinal = read<uint16_t>(value, 4);
  kernel.parameter_bytes.resize(std::max(kernel.parameter_bytes.size(), ordinal + 1));
  kernel.parameter_bytes[ordinal] = read<uint32_t>(value, 8) >> 18;
}

std::map<std::string, KernelFacts> kernels_of(std::string_view elf) {
  const auto header = read<Elf64_Ehdr>(elf, 0);
  const auto section_at = [&](size_t index) {
    return read<Elf64_Shdr>(elf, header.e_shoff + index * header.e_shentsize);
  };
  const char* names = elf.data() + section_at(header.e_shstrndx).sh_offset;
  std::map<std::string, Elf64_Shdr> sections;
  for (size_t i = 0; i < header.e_shnum; ++i)
    sections[names + section_at(i).sh_name] = section_at(i);
  const auto contents = [&](const std::string& name) {
    return elf.substr(sections[name].sh_offset, sections[name].sh_size);
  };
  std::map<uint32_t, int> registers;  // By the number of a function's symbol.
  for_each_record(contents(".nv.info"), [&](uint8_t attribute, std::string_view value) {
    if (attribute == kRegisterCount) registers[read<uint32_t>(value, 0)] = read<int32_t>(value, 4);
  });
  constexpr std::string_view kCode = ".text.";
  std::map<std::string, KernelFacts> kernels;
  for (const auto& [name, section] : sections) {
    if (!name.starts_with(kCode)) continue;
    const std::string entry = name.substr(kCode.size());
    KernelFacts& kernel = kernels[entry];
    kernel.registers = registers[section.sh_info & 0xffffff];
    kernel.shared_bytes = sections[".nv.shared." + entry].sh_size;
    for_each_record(contents(".nv.info." + entry), std::bind_front(add_record, std::ref(kernel)));
  }
  return kernels;
}

}  // namespace

std::string cubin_trailer(std::string_view architecture, std::string_view source) {
  return std::string(kTrailerMark).append(architecture).append("\n").append(source);
}

std::optional<Cubin> read_cubin(std::string_view bytes) {
  const size_t mark = bytes.find(kTrailerMark);
  if (!bytes.starts_with(ELFMAG) || mark == std::string_view::npos) return std::nullopt;
  const std::string_view trailer = bytes.substr(mark + kTrailerMark.size());
  const size_t line = trailer.find('\n');
  return Cubin{std::string(trailer.substr(0, line)), std::string(trailer.substr(line + 1)),
               kernels_of(bytes.substr(0, mark))};
}

}  // namespace fake_gpu
