#include "runtime/data/data_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "runtime/data/npy.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kByteVocab = 256;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// Blocks grow with the text, so that every worker can be sent their list.
int64_t text_block_bytes(const DataFile& file) { return std::max<int64_t>(4096, file.size >> 16); }

bool is_dropped(std::string_view text, size_t at) {
  return text[at] == '\r' && at + 1 < text.size() && text[at + 1] == '\n';
}

void index_text(TokenFile& text, const OpenFile& opened, const DataPoll& poll) {
  const std::string head = opened.read(0, std::ssize(kByteOrderMark));
  if (head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff"))
    refuse_file(opened.path(), "is UTF-16 or UTF-32 text; save it as UTF-8");
  TokenEncoding& encoding = text.encoding;
  encoding.offset = head == kByteOrderMark ? std::ssize(head) : 0;
  const int64_t block = text_block_bytes(text.file);
  const int64_t stretch = std::max<int64_t>((1 << 20) / block, 1) * block;
  for (int64_t offset = encoding.offset; offset < opened.size(); offset += stretch) {
    if (poll) poll();
    // One byte more shows whether a last CR begins a CRLF.
    const std::string bytes = opened.read(offset, stretch + 1);
    if (const size_t at = bytes.find('\0'); at != std::string::npos) {
      refuse_file(
          opened.path(),
          fmt::format("is neither UTF-8 text (byte {} is zero) nor a .npy or .bin token file",
                      offset + at));
    }
    for (int64_t first = 0; first < std::min(stretch, std::ssize(bytes)); first += block) {
      const std::string_view part = std::string_view(bytes).substr(first, block + 1);
      text.block_starts.push_back(encoding.count);
      encoding.count += std::min(block, std::ssize(part));
      for (size_t at = 0; (at = part.find("\r\n", at)) != std::string_view::npos; ++at)
        --encoding.count;
    }
  }
  if (encoding.offset + encoding.count == opened.size()) text.block_starts = std::vector<int64_t>();
  if (text.vocab != kByteVocab && text.vocab != kAnyVocab) {
    refuse_file(opened.path(),
                fmt::format("is text, which only a model with a vocabulary of 256 reads. "
                            "This model's is {}, so it needs tokens, as from `shardwright prepare`",
                            text.vocab));
  }
}

void read_text(const TokenFile& text, const OpenFile& opened, int64_t position,
               std::span<int32_t> tokens) {
  const auto block = std::ranges::upper_bound(text.block_starts, position) - 1;
  const int64_t first = (block - text.block_starts.begin()) * text_block_bytes(text.file);
  // No token takes more than two bytes.
  const std::string bytes =
      opened.read(text.encoding.offset + first, 2 * (position - *block + std::ssize(tokens)));
  size_t at = 0;
  for (int64_t i = *block - position; i < std::ssize(tokens); ++i, ++at) {
    if (is_dropped(bytes, at)) ++at;
    if (i >= 0) tokens[i] = static_cast<unsigned char>(bytes[at]);
  }
}

// The stored integers from `position` on, in the order of the tokens.
void read_stored(const TokenEncoding& encoding, const OpenFile& opened, int64_t position,
                 std::span<std::byte> bytes) {
  const int64_t height = encoding.column_height;
  if (height == 1) return opened.read(encoding.offset + position * encoding.width, bytes);
  const int64_t columns = encoding.count / height;
  const StoredTensor matrix{encoding.offset, encoding.width, {1, height}};
  while (!bytes.empty()) {
    const int64_t row = position / columns;
    const int64_t column = position % columns;
    const int64_t count = std::ssize(bytes) / encoding.width;
    const int64_t rows = column == 0 ? std::max<int64_t>(count / columns, 1) : 1;
    const int64_t length = std::min(count, columns - column);
    read_box(opened, matrix, {{row, row + rows}, {column, column + length}}, bytes.data(),
             {length, 1});
    position += rows * length;
    bytes = bytes.subspan(rows * length * encoding.width);
  }
}

template <typename Integer>
Integer byte_swapped(Integer value) {
  auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  std::reverse(bytes.begin(), bytes.end());
  return std::bit_cast<Integer>(bytes);
}

template <typename Integer>
void read_integers(const TokenFile& file, const OpenFile& opened, int64_t position,
                   std::span<int32_t> tokens) {
  std::vector<Integer> stored(tokens.size());
  read_stored(file.encoding, opened, position, std::as_writable_bytes(std::span(stored)));
  for (size_t i = 0; i < tokens.size(); ++i) {
    const Integer value = file.encoding.big_endian ? byte_swapped(stored[i]) : stored[i];
    if (std::cmp_less(value, 0) || std::cmp_greater_equal(value, file.vocab)) {
      refuse_file(opened.path(),
                  fmt::format("has token {} at position {}, outside the vocabulary of {}", +value,
                              position + i, file.vocab));
    }
    tokens[i] = static_cast<int32_t>(+value);
  }
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path, int64_t vocabulary, const DataPoll& poll,
                     std::optional<DType> dtype)
    : vocab(vocabulary) {
  if (prepared_tokens(path)) {
    const Prepared prepared(path.parent_path());
    prepared.check_tokens();
    documents = prepared.find_documents();
    trained = prepared.find_trained();
  }
  file = find_data_file(path);
  if (file.size == 0) refuse_file(path, "is empty");
  const OpenFile opened(file);
  if (auto binary = binary_encoding(opened, vocab, dtype)) {
    encoding = std::move(*binary);
  } else {
    index_text(*this, opened, poll);
  }
  if (size() == 0) refuse_file(path, "is empty");
}

void TokenFile::read(const OpenFile& opened, int64_t position, std::span<int32_t> tokens) const {
  if (!block_starts.empty()) return read_text(*this, opened, position, tokens);
  switch (encoding.is_signed ? -encoding.width : encoding.width) {
    case 1:
      return read_integers<uint8_t>(*this, opened, position, tokens);
    case -1:
      return read_integers<int8_t>(*this, opened, position, tokens);
    case 2:
      return read_integers<uint16_t>(*this, opened, position, tokens);
    case -2:
      return read_integers<int16_t>(*this, opened, position, tokens);
    case 4:
      return read_integers<uint32_t>(*this, opened, position, tokens);
    case -4:
      return read_integers<int32_t>(*this, opened, position, tokens);
    case 8:
      return read_integers<uint64_t>(*this, opened, position, tokens);
    default:
      return read_integers<int64_t>(*this, opened, position, tokens);
  }
}

}  // namespace shardwright::internal
