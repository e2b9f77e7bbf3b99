#include "runtime/data_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace shardwright::internal {
namespace {

constexpr int64_t kByteVocab = 256;
constexpr size_t kTextBlockBytes = 4096;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool is_dropped(std::string_view text, size_t at) {
  return text[at] == '\r' && at + 1 < text.size() && text[at + 1] == '\n';
}

void check_text(const std::filesystem::path& path, std::string_view text, int64_t vocab) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    refuse_file(path, "is UTF-16 or UTF-32 text; save it as UTF-8");
  }
  if (const size_t at = text.find('\0'); at != std::string_view::npos) {
    refuse_file(
        path,
        fmt::format("is neither UTF-8 text (byte {} is zero) nor a .npy or .bin token file", at));
  }
  if (vocab != kByteVocab && vocab != kAnyVocab) {
    refuse_file(path,
                fmt::format("is text, which only a model with a vocabulary of 256 reads. "
                            "This model's is {}, so it needs tokens, as from `shardwright prepare`",
                            vocab));
  }
}

template <typename Integer>
Integer byte_swapped(Integer value) {
  auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  std::reverse(bytes.begin(), bytes.end());
  return std::bit_cast<Integer>(bytes);
}

}  // namespace

TokenFile::TokenFile(std::filesystem::path path, int64_t vocab)
    : path_(std::move(path)), vocab_(vocab), file_(path_) {
  if (file_.bytes().empty()) refuse_file(path_, "is empty");
  if (const auto encoding = binary_encoding(path_, file_.bytes())) {
    encoding_ = *encoding;
  } else {
    check_text(path_, file_.bytes(), vocab_);
    index_text();
  }
  if (size() == 0) refuse_file(path_, "is empty");
  file_.release(file_.bytes());
}

void TokenFile::index_text() {
  encoding_.offset = file_.bytes().starts_with(kByteOrderMark) ? std::ssize(kByteOrderMark) : 0;
  const std::string_view text = file_.bytes().substr(encoding_.offset);
  encoding_.count = std::ssize(text);
  if (text.find("\r\n") == std::string_view::npos) return;
  encoding_.count = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (at % kTextBlockBytes == 0) block_starts_.push_back(encoding_.count);
    if (!is_dropped(text, at)) ++encoding_.count;
  }
}

void TokenFile::read(int64_t position, std::span<int32_t> tokens) const {
  if (!block_starts_.empty()) return read_text(position, tokens);
  switch (encoding_.is_signed ? -encoding_.width : encoding_.width) {
    case 1:
      return read_integers<uint8_t>(position, tokens);
    case -1:
      return read_integers<int8_t>(position, tokens);
    case 2:
      return read_integers<uint16_t>(position, tokens);
    case -2:
      return read_integers<int16_t>(position, tokens);
    case 4:
      return read_integers<uint32_t>(position, tokens);
    case -4:
      return read_integers<int32_t>(position, tokens);
    case 8:
      return read_integers<uint64_t>(position, tokens);
    default:
      return read_integers<int64_t>(position, tokens);
  }
}

void TokenFile::read_text(int64_t position, std::span<int32_t> tokens) const {
  const std::string_view text = file_.bytes().substr(encoding_.offset);
  const auto block = std::ranges::upper_bound(block_starts_, position) - 1;
  const size_t first = (block - block_starts_.begin()) * kTextBlockBytes;
  size_t at = first;
  for (int64_t i = *block - position; i < std::ssize(tokens); ++i, ++at) {
    if (is_dropped(text, at)) ++at;
    if (i >= 0) tokens[i] = static_cast<unsigned char>(text[at]);
  }
  file_.release(text.substr(first, at - first));
}

template <typename Integer>
void TokenFile::read_integers(int64_t position, std::span<int32_t> tokens) const {
  const std::string_view bytes = file_.bytes().substr(encoding_.offset);
  const int64_t height = encoding_.column_height;
  const int64_t columns = size() / height;
  const std::string_view touched =
      height == 1 ? bytes.substr(position * sizeof(Integer), tokens.size() * sizeof(Integer))
                  : bytes;
  for (int32_t& token : tokens) {
    const int64_t element =
        height == 1 ? position : position % columns * height + position / columns;
    auto value = number_at<Integer>(bytes, element * encoding_.width);
    if (encoding_.big_endian) value = byte_swapped(value);
    if (std::cmp_less(value, 0) || std::cmp_greater_equal(value, vocab_)) {
      refuse_file(path_, fmt::format("has token {} at position {}, outside the vocabulary of {}",
                                     +value, position, vocab_));
    }
    token = static_cast<int32_t>(+value);
    ++position;
  }
  file_.release(touched);
}

}  // namespace shardwright::internal
