// Large data, data in many files, and data that changes.
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <numeric>
#include <random>

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/data/data_source.h"
#include "tests/files.h"
#include "tests/formats/refusal.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Kind = DataDifference::Kind;
using ::testing::HasSubstr;

constexpr int64_t kLarge = int64_t{1} << 30;

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return std::string(as_text(std::as_bytes(std::span(values))));
}

template <typename T>
std::string npy(const std::vector<T>& values, const char* type, const std::string& shape = "",
                bool by_columns = false) {
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({},)}}", type,
                                   by_columns ? "True" : "False",
                                   shape.empty() ? std::to_string(values.size()) : shape);
  header.resize(118, ' ');
  return std::string("\x93NUMPY\1\0\x76\0", 10) + header + bytes_of(values);
}

void overwrite(const fs::path& path, int64_t offset, std::string_view bytes) {
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(offset) << bytes;
}

void touch(const fs::path& path) { ASSERT_EQ(utimensat(AT_FDCWD, path.c_str(), nullptr, 0), 0); }

// What this process has read from files so far.
int64_t bytes_read() {
  std::string name;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> name >> bytes;
  return bytes;
}

CheckedData checked(const std::vector<std::string>& paths, int64_t seq = 4, int64_t batch = 2,
                    uint64_t seed = 0) {
  DataOptions options{paths, 50000, seq, batch, seed};
  options.dtype = "uint16";  // These files are mostly zeros, as wider tokens would be.
  return check_tokens(options);
}

auto reading(const CheckedData& data) {
  return [readers = open_data(data.source)] { return readers(1)("targets", {{0, 2}, {0, 4}}); };
}

RunState recorded(const CheckedData& data) {
  RunState state;
  record_data(data, state);
  return state;
}

class DataChanges : public testing::Test {
 protected:
  std::string zeros(const std::string& name, int64_t size) {
    const std::string path = folder_.write(name, "");
    fs::resize_file(path, size);
    return path;
  }

  // Each token is its position, modulo 50,000, and is a target unless that is a multiple of 3.
  std::string prepare(const std::string& name, const std::vector<int64_t>& starts, int64_t count) {
    fs::create_directory(folder_.path() / name);
    std::vector<uint16_t> tokens(count);
    std::vector<uint8_t> trained(count);
    for (int64_t i = 0; i < count; ++i) {
      tokens[i] = i % 50000;
      trained[i] = tokens[i] % 3 != 0;
    }
    folder_.write(name + "/tokens.npy", npy(tokens, "<u2"));
    folder_.write(name + "/trained.npy", npy(trained, "|b1"));
    folder_.write(name + "/documents.npy", npy(starts, "<i8"));
    folder_.write(name + "/prepared.json",
                  fmt::format(R"({{"version": 1, "tokens": {}, "documents": {}, "dtype": "<u2",
                      "chat": true, "tokenizer": {{"name": "t", "size": 50000, "hash": "0"}}}})",
                              count, starts.size()));
    return folder_.path() / name;
  }

  ScratchFolder folder_;
};

TEST_F(DataChanges, EveryKindOfChangeIsNamedByTheNextReadAndByNewReaders) {
  const std::vector<std::function<void(const std::string&, int64_t)>> changes = {
      [](const auto& path, int64_t) { fs::remove(path); },
      [](const auto& path, int64_t) { fs::resize_file(path, 2); },
      [](const auto& path, int64_t size) { fs::resize_file(path, size + 2); },
      [](const auto& path, int64_t size) { overwrite(path, size / 2, "\1"); },
      [&](const auto& path, int64_t size) {
        const std::string other = zeros("other", size);
        overwrite(other, 0, "\1");
        fs::last_write_time(other, fs::last_write_time(path));
        fs::rename(other, path);
      }};
  for (int64_t size : {int64_t{1000}, kLarge}) {
    for (const auto& change : changes) {
      const std::string path = zeros("a.bin", size);
      const CheckedData data = checked({path});
      const auto read = reading(data);
      read();
      change(path, size);
      EXPECT_THAT(read, refuses("a.bin", "has changed"));
      EXPECT_THAT(reading(data), refuses("a.bin", "has changed"));
    }
  }
}

TEST_F(DataChanges, AFileThatIsShownToBeTheSameIsStillRead) {
  const std::string small = folder_.write("small.bin", bytes_of<uint16_t>({1, 2, 3, 4, 5, 6, 7}));
  const auto read = reading(checked({small}));
  const Array expected = read();
  touch(small);
  EXPECT_EQ(read(), expected);
  fs::rename(folder_.write("copy", file_contents(small)), small);
  EXPECT_EQ(read(), expected);
  overwrite(small, 0, "\2");
  EXPECT_THAT(read, refuses("small.bin", "other contents"));

  const std::string large = zeros("large.bin", kLarge);
  const auto read_large = reading(checked({large}));
  fs::permissions(large, fs::perms::owner_read);
  EXPECT_NO_THROW(read_large());
}

TEST_F(DataChanges, DocumentsAndMasksAreWatchedToo) {
  for (const std::string name : {"documents.npy", "trained.npy"}) {
    const std::string folder = prepare("chat", {0, 5, 9}, 20);
    const CheckedData data = checked({folder});
    const RunState stored = recorded(data);
    overwrite(fs::path(folder) / name, 128 + 8, name == "trained.npy" ? std::string(1, 0) : "\4");
    EXPECT_THAT(reading(data), refuses(name, "has changed"));
    EXPECT_THAT(compare_data(stored, checked({folder})).why, HasSubstr(name + "\" has changed"));
  }
}

TEST_F(DataChanges, LargeDataIsOnlySampledAndReadersCheckTheRest) {
  const std::string path = zeros("a.bin", kLarge);
  overwrite(path, 2 * 123456, "\xff\xff");
  const int64_t before = bytes_read();
  const CheckedData data = checked({path});
  EXPECT_EQ(compare_data(recorded(data), checked({path})).kind, Kind::kNone);
  EXPECT_LT(bytes_read() - before, 4 << 20);
  EXPECT_EQ(data.samples_per_epoch, (kLarge / 2 - 1) / 4);
  const TokenData tokens(std::get<DataOptions>(data.source));
  EXPECT_THAT(
      [&] {
        tokens.reader_in_order(123456 / 4, kLarge)("tokens", {{0, 2}, {0, 4}});
      },
      refuses("a.bin", "token 65535 at position 123456"));
  fs::resize_file(path, 99'000'000);
  EXPECT_THAT([&] { checked({path}); }, refuses("a.bin", "token 65535 at position 123456"));
}

TEST_F(DataChanges, AMegatronIndexIsReadWholeOnlyForSmallData) {
  constexpr int64_t kSequences = 1 << 18;
  for (const int32_t length : {2, 2048}) {
    std::vector<int64_t> offsets(kSequences);
    for (int64_t i = 0; i < kSequences; ++i) offsets[i] = i * length * 2;
    offsets[5000] += 2;
    folder_.write("m.idx", std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + "\x08" +
                               bytes_of<int64_t>({kSequences, 0}) +
                               bytes_of(std::vector<int32_t>(kSequences, length)) +
                               bytes_of(offsets));
    const std::string path = zeros("m.bin", kSequences * length * 2);
    if (length == 2) {
      EXPECT_THAT([&] { checked({path}); }, refuses("m.idx", "sequence 5000"));
    } else {
      EXPECT_EQ(checked({path}).samples_per_epoch, (kSequences * length - 1) / 4);
    }
  }
}

TEST_F(DataChanges, ReadersFindDocumentsOutOfOrder) {
  std::vector<int64_t> starts(2000);
  std::iota(starts.begin(), starts.end(), 0);
  starts[1500] = 7;
  const Prepared prepared(prepare("chat", starts, 2000));
  const PreparedColumn column = prepared.find_documents();
  DocumentIndex index(column, 2000);
  EXPECT_EQ(index.document_at(700), (Range{700, 701}));
  EXPECT_THAT([&] { index.document_at(1500); }, refuses("documents.npy", "document 1499"));
  EXPECT_THAT([&] { checked({prepared.folder()}); }, refuses("documents.npy", "document 1499"));
}

// There are more samples than marks, and documents both shorter and longer than a sample.
TEST_F(DataChanges, ConversationsArePackedAsTheManualSays) {
  constexpr int64_t kSeq = 4;
  std::mt19937 random(1);
  std::vector<int64_t> starts = {0};
  for (int i = 0; i < 250000; ++i)
    starts.push_back(starts.back() + 1 + random() % (i % 50 == 0 ? 30 : 6));
  const int64_t count = starts.back() + 3;
  const auto is_target = [&](int64_t at) {
    return at % 50000 % 3 != 0 && !std::ranges::binary_search(starts, at);
  };
  std::vector<Range> expected;
  for (int64_t begin = 0; begin < count;) {
    const int64_t most = std::min(begin + kSeq + 1, count);
    const int64_t end = most == count ? most : *(std::ranges::upper_bound(starts, most) - 1);
    // A conversation that does not fit is left out, and so is a sample with no target.
    bool has_target = false;
    for (int64_t at = begin; at < end; ++at) has_target = has_target || is_target(at);
    if (has_target) expected.push_back({begin, end});
    begin = end > begin ? end : *std::ranges::upper_bound(starts, begin);
  }
  const TokenData data({{prepare("chat", starts, count)}, 50000, kSeq, 1});
  ASSERT_EQ(data.samples_per_epoch(), std::ssize(expected));
  ASSERT_GT(expected.size(), 1U << 17);
  for (int64_t sample = std::ssize(expected) - 1; sample >= 0; sample -= 37) {
    std::vector<double> targets(kSeq, kIgnoredTarget);
    for (int64_t at = expected[sample].begin + 1; at < expected[sample].end; ++at) {
      if (is_target(at)) targets[at - expected[sample].begin - 1] = static_cast<double>(at % 50000);
    }
    const Reader read = data.reader_in_order(sample, sample + 1);
    ASSERT_EQ(read("tokens", {{0, 1}, {0, 1}}).get(0), expected[sample].begin % 50000) << sample;
    ASSERT_EQ(read("targets", {{0, 1}, {0, kSeq}}).values(), targets) << sample;
  }
}

TEST_F(DataChanges, AResumeTellsChangedDataFromCopiedOrTouchedData) {
  for (int64_t size : {int64_t{1000}, kLarge}) {
    const std::string path = zeros("a.bin", size);
    const RunState stored = recorded(checked({path}));
    const std::string copy = zeros("copy.bin", size);
    EXPECT_EQ(compare_data(stored, checked({copy})).kind, Kind::kNone);
    touch(path);
    EXPECT_EQ(compare_data(stored, checked({path})).kind, Kind::kNone);
    EXPECT_EQ(compare_data(stored, checked({path}, 4, 3)).kind, Kind::kOther);
    EXPECT_EQ(compare_data(stored, checked({path}, 4, 2, 1)).kind, Kind::kOther);
    EXPECT_EQ(compare_data(stored, checked({path, copy})).kind, Kind::kOther);
    overwrite(copy, size - 2, "\1");
    EXPECT_EQ(compare_data(stored, checked({copy})).kind, Kind::kOther);
    overwrite(path, size / 2, "\1");  // In the large file, no sampled block has this.
    const DataDifference difference = compare_data(stored, checked({path}));
    EXPECT_EQ(difference.kind, Kind::kChanged);
    EXPECT_THAT(difference.why, HasSubstr("a.bin\" has changed"));
  }
}

TEST_F(DataChanges, AVersion1StateIsComparedWithAllTheData) {
  const std::string path = zeros("a.bin", kLargeDataBytes);
  const RunState stored{.data_hash = TokenData({{path}, 50000, 4, 2}).validate()};
  EXPECT_EQ(compare_data(stored, checked({path})).kind, Kind::kNone);
  overwrite(path, 123456, "\1");
  EXPECT_EQ(compare_data(stored, checked({path})).kind, Kind::kChanged);
  EXPECT_EQ(compare_data({}, checked({path})).kind, Kind::kNone);
}

TEST_F(DataChanges, TheRecordOfManyFilesIsSmallAndNamesTheOneThatChanged) {
  std::vector<std::string> paths;
  for (int i = 0; i < 2000; ++i) paths.push_back(zeros(fmt::format("{}.bin", i), 20));
  const RunState stored = recorded(checked(paths));
  EXPECT_LT(describe(stored.data).size(), 16000U);
  overwrite(paths[1234], 0, "\1");
  EXPECT_EQ(compare_data(stored, checked(paths)).why,
            fmt::format("\"{}\" has changed since the checkpoint was saved", paths[1234]));
  for (int i = 700; i < 2000; ++i) fs::remove(paths[i]);
  EXPECT_THAT([&] { checked(paths); }, refuses("/700.bin", "No such file"));
}

TEST_F(DataChanges, AStepOpensOnlyTheFilesOfItsSamples) {
  std::vector<std::string> paths;
  for (int i = 0; i < 20; ++i) paths.push_back(prepare(std::to_string(i), {0, 5}, 10));
  const CheckedData data = checked(paths);
  const Array expected = reading(data)();
  const std::string samples = describe_samples(data.source, 1);
  // Finding where a sample ends may look at the first document of the next folder.
  int removed = 0;
  for (size_t i = 1; i < paths.size(); ++i) {
    if (samples.find(paths[i] + "/") != std::string::npos ||
        samples.find(paths[i - 1] + "/") != std::string::npos)
      continue;
    fs::remove_all(paths[i]);
    ++removed;
  }
  EXPECT_GE(removed, 15);
  EXPECT_EQ(reading(data)(), expected);
}

TEST_F(DataChanges, SamplesAreNamedByFileAndPlace) {
  std::vector<uint16_t> tokens(43);
  std::iota(tokens.begin(), tokens.end(), 0);
  const std::string all = bytes_of(tokens);
  const std::string a = folder_.write("a.bin", all.substr(0, 16));
  const std::string b = folder_.write("b.bin", all.substr(16));
  const CheckedData data = checked({a, b}, 4, 2, 7);
  ASSERT_THAT(open_data(data.source)(1)("tokens", {{0, 2}, {0, 1}}).values(),
              testing::ElementsAre(6, 30));
  EXPECT_EQ(describe_samples(data.source, 1),
            fmt::format("tokens 6-7 of \"{}\"; tokens 0-2, 22-26 of \"{}\"", a, b));

  const std::string x = folder_.write("x.npy", npy(tokens, "<u2"));
  EXPECT_EQ(describe_samples(ArrayOptions{{{"x", x, {3}, 0}}, 0, false}, 15),
            fmt::format("rows 42, 0, 1 of \"{}\"", x));
}

// The rows are long enough that a box of either layout takes several reads.
TEST_F(DataChanges, ABoxOfAnArrayIsReadInEitherLayoutAndChecked) {
  constexpr int64_t kRows = 3000;
  constexpr int64_t kColumns = 7;
  for (const bool by_columns : {false, true}) {
    std::vector<int32_t> stored(kRows * kColumns);
    for (int32_t i = 0; i < std::ssize(stored); ++i)
      stored[by_columns ? i % kColumns * kRows + i / kColumns : i] = i;
    const std::string path = folder_.write("x.npy", npy(stored, "<i4", "3000, 7", by_columns));
    ArrayInput input{"x", path, {kColumns, 2}, 1};
    input.limits = {{"the table", 0, 100}};
    const InputFile file(input);
    EXPECT_THAT(file.read(2, {{3, 6}, {0, 2}}, 0, false).values(),
                testing::ElementsAre(17, 24, 18, 25, 19, 26));
    EXPECT_THAT(
        [&] {
          file.read(8, {{2, 6}, {0, 2}}, 0, false);
        },
        refuses("the table", "element 107 of", "x.npy", "from 0 to 100", "[15, 2]"));
    std::vector<int32_t> tokens(30);
    TokenFile(path, 50000).read(1000, tokens);
    for (int32_t i = 0; i < 30; ++i) EXPECT_EQ(tokens[i], 1000 + i);
  }
}

}  // namespace
}  // namespace shardwright::internal
