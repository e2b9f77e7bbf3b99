#include <sys/stat.h>

#include "runtime/data/data.h"
#include "tests/files.h"
#include "tests/formats/refusal.h"

namespace shardwright::internal {
namespace {

using namespace std::string_literals;
using Tokens = std::vector<int32_t>;

std::string stored(const std::string& name) { return test_data("formats/" + name); }

Tokens tokens_of(const std::string& path, int64_t vocab = 256) {
  const TokenFile file(path, vocab);
  Tokens tokens(file.size());
  file.read(0, tokens);
  return tokens;
}

Tokens token_bytes(std::string_view text) {
  Tokens tokens;
  for (unsigned char byte : text) tokens.push_back(byte);
  return tokens;
}

Tokens stored_tokens() {
  Tokens tokens(24);
  for (int i = 0; i < 24; ++i) tokens[i] = (37 * i + 11) % 251;
  return tokens;
}

auto validating(const std::vector<std::string>& paths, int64_t vocab = 256, int64_t seq = 4) {
  return [=] { return TokenData({paths, vocab, seq, 1}).validate(); };
}

const std::vector<std::string> kStoredFiles = {
    "uint8.npy",         "uint16.npy",          "int32-big-endian.npy", "int64-rows.npy",
    "int16-columns.npy", "uint64-version2.npy", "nanogpt.bin",          "llmc-gpt2.bin",
    "llmc-llama.bin",    "megatron-uint16.bin", "megatron-int32.bin"};

TEST(TokenFiles, EveryFormatGivesTheStoredTokens) {
  const Tokens expected = stored_tokens();
  for (const std::string& name : kStoredFiles) {
    EXPECT_EQ(tokens_of(stored(name)), expected) << name;
    Tokens middle(9);
    TokenFile(stored(name), 256).read(7, middle);
    EXPECT_THAT(middle, testing::ElementsAreArray(&expected[7], 9)) << name;
  }
}

TEST(TokenFiles, AMegatronPairHasFourNames) {
  const std::string prefix = stored("megatron-int32");
  const uint64_t expected = validating({stored("uint8.npy")})();
  EXPECT_EQ(validating({prefix})(), expected);
  EXPECT_EQ(validating({prefix + ".idx"})(), expected);
  EXPECT_EQ(validating({prefix + ".bin"})(), expected);
  EXPECT_EQ(validating({prefix + ".bin", prefix + ".idx"})(), expected);
}

TEST(TokenFiles, ExtensionsMayHaveAnyLetterCase) {
  const ScratchFolder folder;
  folder.write("pair.Idx", file_contents(stored("megatron-int32.idx")));
  EXPECT_EQ(tokens_of(folder.write("pair.BIN", file_contents(stored("megatron-int32.bin")))),
            stored_tokens());
  EXPECT_EQ(tokens_of(folder.write("a.NPY", file_contents(stored("uint16.npy")))), stored_tokens());
  EXPECT_EQ(tokens_of(folder.write("b.Bin", file_contents(stored("nanogpt.bin")))),
            stored_tokens());
}

TEST(TokenFiles, TextIsItsBytes) {
  const ScratchFolder folder;
  EXPECT_THAT(tokens_of(folder.write("a", "h\xc3\xa9\r!\n")),
              testing::ElementsAre('h', 0xc3, 0xa9, '\r', '!', '\n'));
}

TEST(TokenFiles, WindowsTextReadsLikeCleanTextFromEveryPosition) {
  // Lines of 7 bytes put a CRLF across some of the boundaries between blocks.
  std::string clean;
  std::string windows = "\xef\xbb\xbf";
  for (int line = 10000; line < 15000; ++line) {
    clean += std::to_string(line) + "\n";
    windows += std::to_string(line) + "\r\n";
  }
  const ScratchFolder folder;
  const std::string path = folder.write("windows.txt", windows);
  ASSERT_EQ(tokens_of(path), token_bytes(clean));
  const TokenFile file(path, 256);
  for (int64_t position = 0; position + 3 <= file.size(); ++position) {
    Tokens part(3);
    file.read(position, part);
    ASSERT_EQ(part, token_bytes(clean.substr(position, 3))) << position;
  }
  EXPECT_EQ(tokens_of(folder.write("marked.txt", "\xef\xbb\xbf" + clean)), token_bytes(clean));
}

TEST(TokenFiles, WhatIsNotAFileOfTokensIsRefusedWithTheCause) {
  const ScratchFolder folder;
  const auto with = [&](const char* name, const std::string& contents) {
    return validating({folder.write(name, contents)});
  };
  EXPECT_THAT(validating({}), refuses("no data file"));
  EXPECT_THAT(validating({folder.path() / "absent.txt"}), refuses("absent.txt", "No such file"));
  EXPECT_THAT(validating({folder.path()}), refuses("is a directory"));
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(validating({folder.path() / "pipe"}), refuses("is a pipe"));
  EXPECT_THAT(with("a.txt", ""), refuses("a.txt", "is empty"));
  EXPECT_THAT(with("b.txt", "\xef\xbb\xbf"), refuses("b.txt", "is empty"));
  EXPECT_THAT(with("c.txt", "\xff\xfeh\0i\0"s), refuses("c.txt", "UTF-16"));
  EXPECT_THAT(with("d.gz", "\x1f\x8b\x08\0junk"s), refuses("d.gz", "byte 3 is zero"));
  EXPECT_THAT(with("e.npy", "plain words"), refuses("e.npy", "not a NumPy"));
  EXPECT_THAT(with("f.bin", "odd"), refuses("f.bin", "no whole number of 16-bit"));
  EXPECT_THAT(with("g.idx", "x"), refuses("g.idx", "no .bin"));
  EXPECT_THAT(with("g.bin", "ab"), refuses("g.idx", "not a Megatron index"));
  EXPECT_THAT(validating({stored("float32.npy")}), refuses("'<f4'", "integers"));
  EXPECT_THAT(validating({stored("cube.npy")}), refuses("3 dimensions"));
  EXPECT_THAT(validating({folder.write("h.txt", "some words")}, 50304),
              refuses("is text", "50304"));
}

TEST(TokenFiles, DataIsTooShortOnlyBelowOneSequenceAndOneToken) {
  EXPECT_NO_THROW(validating({stored("uint8.npy")}, 256, 23)());
  EXPECT_THAT(validating({stored("uint8.npy")}, 256, 24),
              refuses("uint8.npy", "too short", "24 tokens", "needs 25"));
  EXPECT_NO_THROW(validating({stored("uint8.npy"), stored("nanogpt.bin")}, 256, 47)());
}

TEST(TokenFiles, ATokenOutsideTheVocabularyIsNamedWithItsPlace) {
  const ScratchFolder folder;
  const std::string small = folder.write("small.bin", "\1\0\2\0"s);
  EXPECT_THAT(validating({small, stored("llmc-llama.bin")}, 233),
              refuses("llmc-llama.bin", "token 233 at position 6", "vocabulary of 233"));
  std::string negative = file_contents(stored("int64-rows.npy"));
  negative.replace(negative.size() - 8, 8, 8, '\xff');
  EXPECT_THAT(validating({folder.write("negative.npy", negative)}),
              refuses("token -1 at position 23"));
  std::string wide = file_contents(stored("int64-rows.npy"));
  wide[wide.size() - 4] = 1;
  EXPECT_THAT(validating({folder.write("wide.npy", wide)}),
              refuses("token 4294967405 at position 23"));
}

TEST(TokenFiles, EveryTruncationOfAFileWithAHeaderIsRefused) {
  const ScratchFolder folder;
  folder.write("megatron-int32.idx", file_contents(stored("megatron-int32.idx")));
  for (const char* name :
       {"int64-rows.npy", "uint64-version2.npy", "llmc-gpt2.bin", "megatron-int32.bin"}) {
    const std::string whole = file_contents(stored(name));
    for (size_t size = 0; size < whole.size(); ++size) {
      ASSERT_THAT(validating({folder.write(name, whole.substr(0, size))}), refuses(name)) << size;
    }
  }
}

TEST(TokenFiles, ADamagedHeaderIsRefusedOrChangesNothing) {
  const ScratchFolder folder;
  folder.write("megatron-int32.bin", file_contents(stored("megatron-int32.bin")));
  const uint64_t expected = validating({stored("uint8.npy")})();
  for (const char* name : {"int64-rows.npy", "megatron-int32.idx"}) {
    const std::string whole = file_contents(stored(name));
    for (size_t at = 0; at < std::min<size_t>(whole.size(), 128); ++at) {
      std::string damaged = whole;
      damaged[at] ^= '\x80';
      try {
        EXPECT_EQ(validating({folder.write(name, damaged)})(), expected) << name << at;
      } catch (const ValueError& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr(name));
      }
    }
  }
}

}  // namespace
}  // namespace shardwright::internal
