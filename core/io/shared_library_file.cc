#include "core/io/shared_library_file.h"

#include <elf.h>

#include <algorithm>

namespace shardwright::internal {
namespace {

// `size` bytes from `offset` on, or as many of them as there are.
std::string_view part_of(std::string_view bytes, uint64_t offset, uint64_t size = UINT64_MAX) {
  return bytes.substr(std::min<uint64_t>(offset, bytes.size()), size);
}

template <typename Entry>
std::vector<Entry> table_in(std::string_view bytes) {
  std::vector<Entry> table;
  for (; bytes.size() >= sizeof(Entry); bytes.remove_prefix(sizeof(Entry)))
    table.push_back(number_at<Entry>(bytes, 0));
  return table;
}

}  // namespace

SharedObject::SharedObject(const std::filesystem::path& path) : file_(path) {
  const std::string_view bytes = file_.bytes();
  if (bytes.size() < sizeof(Elf64_Ehdr) || !bytes.starts_with(ELFMAG) ||
      bytes[EI_CLASS] != ELFCLASS64)
    return;
  const auto header = number_at<Elf64_Ehdr>(bytes, 0);
  const auto sections =
      table_in<Elf64_Shdr>(part_of(bytes, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)));
  const auto dynamic = std::ranges::find(sections, Elf64_Word{SHT_DYNAMIC}, &Elf64_Shdr::sh_type);
  if (dynamic == sections.end() || dynamic->sh_link >= sections.size()) return;
  const auto contents = [&](const Elf64_Shdr& section) {
    return part_of(bytes, section.sh_offset, section.sh_size);
  };
  strings_ = contents(sections[dynamic->sh_link]);

  constexpr std::string_view kOrigin = "$ORIGIN";
  for (const Elf64_Dyn& entry : table_in<Elf64_Dyn>(contents(*dynamic))) {
    if (entry.d_tag != DT_NEEDED && entry.d_tag != DT_RUNPATH && entry.d_tag != DT_RPATH) continue;
    std::string_view text = part_of(strings_, entry.d_un.d_val);
    text = text.substr(0, text.find('\0'));
    if (entry.d_tag == DT_NEEDED) {
      needed_.emplace_back(text);
      continue;
    }
    for (std::string folder : split_list(text, ':')) {
      if (folder.starts_with(kOrigin)) folder.replace(0, kOrigin.size(), path.parent_path());
      search_path_.emplace_back(folder);
    }
  }
}

// A linker may store one name as the end of another, so only the end is certain.
bool SharedObject::has_symbol(std::string_view name) const {
  return strings_.find(std::string(name) + '\0') != std::string_view::npos;
}

std::vector<std::string> split_list(std::string_view list, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin < list.size();) {
    const size_t end = std::min(list.find(separator, begin), list.size());
    if (end > begin) parts.emplace_back(list.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

}  // namespace shardwright::internal
