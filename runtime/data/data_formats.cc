#include "runtime/data/data_formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <unordered_set>

#include "core/base/error.h"
#include "core/io/files.h"
#include "runtime/data/for_each_file.h"
#include "runtime/data/npy.h"
#include "runtime/data/prepared.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::string_view kMegatronMagic = "MMIDIDX\0\0"sv;

bool can_be_found(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::string lower_extension(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

// Finds the file "<prefix>.<extension>", with the extension in any letter case.
std::optional<fs::path> find_file(const fs::path& prefix, std::string_view extension) {
  for (unsigned capitals = 0; capitals < 1U << extension.size(); ++capitals) {
    std::string name = prefix.string() + ".";
    for (size_t i = 0; i < extension.size(); ++i) {
      name += static_cast<char>((capitals >> i) & 1 ? std::toupper(extension[i]) : extension[i]);
    }
    if (can_be_found(name)) return name;
  }
  return std::nullopt;
}

fs::path prefix_of(fs::path path) { return path.replace_extension(); }

void check_size(const OpenFile& file, const TokenEncoding& encoding, std::string_view source) {
  const int64_t room = file.size() - encoding.offset;
  if (room % encoding.width != 0 || room / encoding.width != encoding.count) {
    refuse_file(
        file.path(),
        fmt::format(
            "has {} bytes of tokens, but {} says {} tokens of {} bytes: it is truncated or damaged",
            room, source, encoding.count, encoding.width));
  }
}

TokenEncoding npy_encoding(const OpenFile& file) {
  const std::string& path = file.path();
  const NpyHeader header = read_npy_header(file);
  if (!header.dtype || !is_integer(*header.dtype)) {
    refuse_file(path, fmt::format("has elements of type '{}', and tokens must be integers",
                                  header.type_text));
  }
  const Shape& shape = header.shape;
  if (shape.size() != 1 && shape.size() != 2) {
    refuse_file(path,
                fmt::format("has {} dimensions, and an array of tokens has 1 or 2", shape.size()));
  }
  TokenEncoding encoding = {.offset = header.offset,
                            .count = element_count(shape),
                            .width = size_of(*header.dtype),
                            .is_signed = !is_unsigned(*header.dtype),
                            .big_endian = header.big_endian,
                            .column_height = shape.size() == 2 && header.by_columns ? shape[0] : 1};
  check_size(file, encoding, "its header");
  return encoding;
}

// The index is the magic, a version, a type, two counts, and then each sequence's int32 length,
// each sequence's int64 offset, and the documents.
class MegatronIndex {
 public:
  explicit MegatronIndex(const DataFile& file) : file_(file) {
    const std::string header = file_.read(0, kHeaderBytes);
    if (header.size() < kHeaderBytes || !header.starts_with(kMegatronMagic))
      refuse_file(file.path, "is not a Megatron index");
    if (const auto version = number_at<uint64_t>(header, 9); version != 1)
      refuse_file(file.path, fmt::format("has the unknown index version {}", version));
    // By type code: uint8, int8, int16, int32, int64, two floats, uint16.
    constexpr std::array<int64_t, 9> kWidths = {0, 1, 1, 2, 4, 8, 0, 0, 2};
    const auto code = number_at<uint8_t>(header, 17);
    if (code >= kWidths.size() || kWidths[code] == 0)
      refuse_file(file.path, fmt::format("has type code {}, and tokens must be integers", code));
    encoding_ = {.width = kWidths[code], .is_signed = code != 1 && code != 8, .index = file};
    sequences_ = number_at<int64_t>(header, 18);
    if (sequences_ < 0 || sequences_ > (file.size - kHeaderBytes) / 12)
      refuse_file(file.path, "is truncated");
  }

  TokenEncoding encoding() const {
    TokenEncoding encoding = encoding_;
    int64_t end = check_from(0);
    if (sequences_ > kStretch + 1) end = check_from(sequences_ - kStretch - 1);
    encoding.count = end / encoding.width;
    return encoding;
  }

  void validate(const DataPoll& poll) const {
    for (int64_t first = 0; first < sequences_; first += kStretch) {
      if (poll) poll();
      check_from(first);
    }
  }

 private:
  static constexpr int64_t kHeaderBytes = 34;
  static constexpr int64_t kStretch = 1024;

  // Checks that the `kStretch` sequences after `first` each follow the one before, and returns the
  // byte at which they end.
  int64_t check_from(int64_t first) const {
    const int64_t count = std::min(kStretch + 1, sequences_ - first);
    const std::string lengths = file_.read(kHeaderBytes + 4 * first, 4 * count);
    const std::string offsets = file_.read(kHeaderBytes + 4 * sequences_ + 8 * first, 8 * count);
    // It is unsigned so that a damaged offset cannot overflow.
    uint64_t end = first == 0 ? 0 : number_at<uint64_t>(offsets, 0);
    for (int64_t i = 0; i < count; ++i) {
      if (number_at<uint64_t>(offsets, 8 * i) != end) {
        refuse_file(
            file_.path(),
            fmt::format("is damaged: sequence {} does not follow the one before", first + i));
      }
      end += number_at<int32_t>(lengths, 4 * i) * encoding_.width;
    }
    return static_cast<int64_t>(end);
  }

  OpenFile file_;
  TokenEncoding encoding_;
  int64_t sequences_ = 0;
};

TokenEncoding megatron_encoding(const OpenFile& file, const fs::path& index_path) {
  const DataFile index = find_data_file(index_path);
  TokenEncoding encoding = MegatronIndex(index).encoding();
  check_size(file, encoding, fmt::format("\"{}\"", index.path));
  return encoding;
}

// The header is 256 int32: a magic number, its version, the token count, and zeros.
std::optional<TokenEncoding> llmc_encoding(const OpenFile& file) {
  constexpr int64_t kHeaderBytes = 1024;
  constexpr int32_t kGpt2Magic = 20240520;
  constexpr int32_t kLlamaMagic = 20240801;
  const std::string& path = file.path();
  const std::string bytes = file.read(0, kHeaderBytes);
  const int32_t magic = bytes.size() < 4 ? 0 : number_at<int32_t>(bytes, 0);
  if (magic != kGpt2Magic && magic != kLlamaMagic) return std::nullopt;
  if (bytes.size() < kHeaderBytes) refuse_file(path, "ends within its llm.c header");
  if (const auto version = number_at<int32_t>(bytes, 4); version != (magic == kGpt2Magic ? 1 : 7)) {
    refuse_file(path, fmt::format("has the unknown llm.c version {}", version));
  }
  TokenEncoding encoding = {.offset = kHeaderBytes,
                            .count = number_at<int32_t>(bytes, 8),
                            .width = magic == kGpt2Magic ? 2 : 4};
  check_size(file, encoding, "its llm.c header");
  return encoding;
}

// Whether the file's start, middle and end hold ids of the vocabulary when read as 32 bits each.
// With 16-bit tokens, every second one would then have to be 0, or nearly so.
bool looks_wider(const OpenFile& file, int64_t vocab) {
  constexpr int64_t kBlock = 4096;
  constexpr int64_t kLargestVocab = 1 << 19;
  if (file.size() % 4 != 0) return false;
  uint32_t highest = 0;
  const int64_t last = std::max<int64_t>(file.size() - kBlock, 0);
  for (const int64_t offset : {int64_t{0}, last / 8 * 4, last}) {
    const std::string bytes = file.read(offset, kBlock);
    for (int64_t at = 0; at < std::ssize(bytes); at += 4)
      highest = std::max(highest, number_at<uint32_t>(bytes, at));
  }
  return highest > 0 && highest < (vocab == kAnyVocab ? kLargestVocab : 1 << 16);
}

TokenEncoding headerless_encoding(const OpenFile& file, int64_t vocab, std::optional<DType> dtype) {
  const auto doubt = [&](const std::string& why) {
    refuse_file(file.path(),
                fmt::format("has no header or index to give the width of its tokens, and {}. Say "
                            "which it is with --token-dtype, as in uint16 or uint32; in Python, "
                            "with sw.data.tokens(dtype=)",
                            why));
  };
  if (!dtype && vocab > 1 << 16 && vocab != kAnyVocab)
    doubt(fmt::format("the usual 16 bits cannot hold a vocabulary of {}", vocab));
  if (!dtype && looks_wider(file, vocab)) doubt("they look wider than the usual 16 bits");
  const DType type = dtype.value_or(DType::kUInt16);
  const int64_t width = size_of(type);
  if (file.size() % width != 0) {
    refuse_file(file.path(),
                fmt::format("has {} bytes, which is no whole number of {}-bit tokens. It has no "
                            "header or index, so --token-dtype gives their type",
                            file.size(), 8 * width));
  }
  return {.count = file.size() / width, .width = width, .is_signed = !is_unsigned(type)};
}

TokenEncoding bin_encoding(const OpenFile& file, int64_t vocab, std::optional<DType> dtype) {
  const fs::path path = file.path();
  if (const auto index = find_file(prefix_of(path), "idx")) return megatron_encoding(file, *index);
  if (const auto encoding = llmc_encoding(file)) return *encoding;
  return headerless_encoding(file, vocab, dtype);
}

}  // namespace

std::vector<fs::path> token_files(const std::vector<std::string>& paths) {
  const auto hash = [](const fs::path& path) { return fs::hash_value(path); };
  const std::unordered_set<fs::path, decltype(hash)> named(paths.begin(), paths.end());
  // An entry stays empty if another of `paths` names its file.
  std::vector<std::optional<fs::path>> found(paths.size());
  for_each_file(paths.size(), {}, [&](size_t i, const DataPoll& /*poll*/) {
    const fs::path path = paths[i];
    if (const auto tokens = prepared_tokens(path)) {
      if (*tokens == path || !named.contains(*tokens)) found[i] = tokens;
    } else if (!can_be_found(path)) {
      const bool is_prefix = find_file(path, "idx").has_value();
      found[i] = is_prefix ? find_file(path, "bin").value_or(path) : path;
    } else if (lower_extension(path) == ".idx") {
      const auto bin = find_file(prefix_of(path), "bin");
      if (!bin) refuse_file(path, "is an index with no .bin file beside it");
      if (!named.contains(*bin)) found[i] = bin;
    } else {
      found[i] = path;
    }
  });
  std::vector<fs::path> files;
  for (std::optional<fs::path>& file : found) {
    if (file) files.push_back(std::move(*file));
  }
  return files;
}

std::optional<TokenEncoding> binary_encoding(const OpenFile& file, int64_t vocab,
                                             std::optional<DType> dtype) {
  const std::string extension = lower_extension(file.path());
  if (extension == ".npy" || file.read(0, std::ssize(kNpyMagic)) == kNpyMagic)
    return npy_encoding(file);
  if (extension == ".bin") return bin_encoding(file, vocab, dtype);
  return std::nullopt;
}

std::optional<DType> token_dtype_named(const std::string& name) {
  if (name.empty()) return std::nullopt;
  for (const DType dtype : {DType::kUInt8, DType::kInt16, DType::kUInt16, DType::kInt32,
                            DType::kUInt32, DType::kInt64, DType::kUInt64}) {
    if (to_string(dtype) == name) return dtype;
  }
  throw ValueError(fmt::format(
      "the type of tokens is uint8, int16, uint16, int32, uint32, int64 or uint64, not \"{}\"",
      name));
}

void validate_index(const DataFile& index, const DataPoll& poll) {
  MegatronIndex(index).validate(poll);
}

}  // namespace shardwright::internal
