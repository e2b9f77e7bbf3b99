#include "runtime/checkpoint/checkpoint.h"

#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <numeric>
#include <random>

#include "core/base/boxes.h"
#include "tests/files.h"
#include "tests/formats/refusal.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Ranks = std::vector<std::vector<Piece>>;

Array counting(DType dtype, const Shape& shape) {
  std::vector<double> values(element_count(shape));
  std::iota(values.begin(), values.end(), 1);
  return {dtype, shape, values};
}

Piece piece_of(const std::string& name, const Array& whole, const Box& box) {
  return {name, whole.shape(), box, whole.slice(box)};
}

void save_ranks(const fs::path& folder, const Ranks& ranks) {
  for (int rank = 0; rank < ranks.size(); ++rank) {
    save_rank(folder, rank, [&](const auto& take) {
      for (const Piece& piece : ranks[rank]) take(piece);
    });
  }
}

void save(const fs::path& folder, const Ranks& ranks, const RunState& state = {}) {
  save_ranks(folder, ranks);
  commit_checkpoint(folder, static_cast<int>(ranks.size()), state);
}

// What data/checkpoint-v1 and data/checkpoint-v2 hold.
const Arrays& sample_tensors() {
  static const Arrays kTensors = {{"w", counting(DType::kFloat32, {3, 4})},
                                  {"w:m", counting(DType::kFloat64, {3, 4})},
                                  {"scale", counting(DType::kBFloat16, {})}};
  return kTensors;
}

RunState sample_state(int version = kCheckpointFormatVersion) {
  return {.step = 7,
          .seed = UINT64_MAX,
          .model = {{"family", std::string("gpt2")},
                    {"layers", int64_t{4}},
                    {"tied_head", true},
                    {"norm_eps", 1e-5}},
          .settings = {{"data", std::string("caf\xe9.txt")},
                       {"cuts", Shape{2, 1}},
                       {"type", DType::kFloat32},
                       {"lr", 0.1 + 0.2}},
          .samples_seen = 56,
          .data_hash = 0xfedcba9876543210,
          .updates = version == 1 ? 7 : 5,
          .is_timed = version > 1,
          .data = version == 1 ? Attrs() : Attrs{{"files", int64_t{3}}}};
}

void save_sample(const fs::path& folder) {
  const Arrays& all = sample_tensors();
  save(folder,
       {{piece_of("w", all.at("w"), {{0, 3}, {0, 2}}),
         piece_of("w:m", all.at("w:m"), {{0, 3}, {0, 4}})},
        {piece_of("w", all.at("w"), {{0, 3}, {2, 4}}), piece_of("scale", all.at("scale"), {})},
        {}},
       sample_state());
}

void expect_sample(const fs::path& folder, int version = kCheckpointFormatVersion) {
  Checkpoint checkpoint(folder);
  checkpoint.verify();
  EXPECT_EQ(checkpoint.state(), sample_state(version));
  EXPECT_EQ(checkpoint.tensors().size(), sample_tensors().size());
  for (const auto& [name, array] : sample_tensors()) {
    EXPECT_EQ(checkpoint.reader()(name, whole_box(checkpoint.tensors().at(name).shape)), array);
  }
}

class Checkpoints : public testing::Test {
 protected:
  void edit(const std::string& name, const std::string& from, const std::string& to) {
    std::string text = file_contents(folder_ / name);
    scratch_.write(name, text.replace(text.find(from), from.size(), to));
  }
  auto verifying() {
    return [this] { Checkpoint(folder_).verify(); };
  }
  auto committing(int ranks) {
    return [this, ranks] { commit_checkpoint(folder_, ranks, {}); };
  }

  const ScratchFolder scratch_;
  const fs::path folder_ = scratch_.path();
};

TEST_F(Checkpoints, Version1StillLoads) { expect_sample(test_data("formats/checkpoint-v1"), 1); }

TEST_F(Checkpoints, Version2StillLoads) { expect_sample(test_data("formats/checkpoint-v2"), 2); }

TEST_F(Checkpoints, TheManifestAloneSuffices) {
  save_sample(folder_);
  ASSERT_TRUE(fs::remove(folder_ / "index.bin"));
  expect_sample(folder_);
}

TEST_F(Checkpoints, DISABLED_WriteStoredFile) {
  save_sample(test_data("formats/checkpoint-v" + std::to_string(kCheckpointFormatVersion)));
}

TEST_F(Checkpoints, KeepsTensorsAndState) {
  save_sample(checkpoint_folder(folder_, 7));
  expect_sample(folder_ / "checkpoints/step-00000007");
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(checkpoint_folder(folder_, 7)))
    names.push_back(entry.path().filename());
  EXPECT_THAT(
      names, testing::UnorderedElementsAre("manifest.json", "index.bin", "rank-00000-0.safetensors",
                                           "rank-00001-0.safetensors"));
}

TEST_F(Checkpoints, AnyBoxCanBeReadFromAnySharding) {
  std::mt19937 random(1);
  const Array whole = counting(DType::kInt32, {5, 7, 6});
  const auto between = [&](int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random() % (high - low + 1));
  };
  for (int round = 0; round < 20; ++round) {
    std::vector<Box> boxes = {whole_box(whole.shape())};
    for (int cut = 0; cut < round; ++cut) {
      Box& box = boxes[random() % boxes.size()];
      Box rest = box;
      const size_t d = random() % 3;
      box[d].end = rest[d].begin = between(box[d].begin, box[d].end);
      boxes.push_back(rest);
    }
    Ranks ranks(3);
    for (const Box& box : boxes) ranks[random() % 3].push_back(piece_of("t", whole, box));
    save(checkpoint_folder(folder_, round), ranks);
    Checkpoint checkpoint(checkpoint_folder(folder_, round));
    for (int read = 0; read < 20; ++read) {
      Box box;
      for (int64_t size : whole.shape()) {
        const int64_t begin = between(0, size);
        box.push_back({begin, between(begin, size)});
      }
      ASSERT_EQ(checkpoint.read("t", box), whole.slice(box)) << round << slice_text(box);
    }
  }
}

TEST_F(Checkpoints, ManyPiecesOddSizesAndOddNamesSurvive) {
  Arrays arrays = {{std::string(40000, 'n'), counting(DType::kFloat64, {2})},
                   {"__metadata__", counting(DType::kBool, {3})},
                   {"../\"q\"\\\n\xc3\xa9", counting(DType::kInt64, {1})},
                   {"nothing", counting(DType::kFloat32, {0, 3})}};
  for (int i = 0; i < 600; ++i)
    arrays["p" + std::to_string(i)] = counting(DType::kFloat32, {i % 4});
  Ranks ranks(1);
  for (const auto& [name, array] : arrays)
    ranks[0].push_back(piece_of(name, array, whole_box(array.shape())));
  save(folder_, ranks);
  Checkpoint checkpoint(folder_);
  for (const auto& [name, array] : arrays)
    EXPECT_EQ(checkpoint.read(name, whole_box(array.shape())), array);
}

TEST_F(Checkpoints, AReadTouchesOnlyWhatHoldsItsBox) {
  const Array whole = counting(DType::kFloat64, {4, 1 << 17});  // A row is one chunk.
  const auto rows = [](int64_t begin, int64_t end) { return Box{{begin, end}, {0, 1 << 17}}; };
  save(folder_, {{piece_of("t", whole, rows(0, 3))}, {piece_of("t", whole, rows(3, 4))}});
  fs::remove(folder_ / "rank-00001-0.safetensors");
  std::string bytes = file_contents(folder_ / "rank-00000-0.safetensors");
  bytes.back() ^= 1;
  scratch_.write("rank-00000-0.safetensors", bytes);

  Checkpoint checkpoint(folder_);
  EXPECT_EQ(checkpoint.read("t", rows(0, 2)), whole.slice(rows(0, 2)));
  EXPECT_THAT([&] { checkpoint.read("t", rows(2, 3)); },
              refuses("rank-00000-0", "t[0:3,", "damaged"));
  EXPECT_THAT([&] { checkpoint.read("t", rows(3, 4)); }, refuses("rank-00001-0", "No such file"));
  EXPECT_THAT([&] { checkpoint.read("t", rows(3, 5)); }, refuses("no part [3:5,"));
  EXPECT_THAT([&] { checkpoint.read("u", {}); }, refuses("no tensor \"u\""));
}

int64_t bytes_read_so_far() {
  std::string field;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> field >> bytes;
  return bytes;
}

// 16,900 pieces need three levels of nodes.
TEST_F(Checkpoints, ABoxIsFoundAmongManyPiecesWithLittleReading) {
  constexpr int64_t kSide = 130;
  const Array whole = counting(DType::kInt32, {kSide, 2 * kSide});
  Ranks ranks(2);
  for (int64_t i = 0; i < kSide * kSide; ++i) {
    const int64_t row = i % kSide;
    const int64_t column = 2 * (i / kSide);
    ranks[i % 2].push_back(piece_of("t", whole, {{row, row + 1}, {column, column + 2}}));
  }
  save(folder_, ranks);
  for (const Box& box :
       {Box{{0, 1}, {0, 1}}, Box{{63, 66}, {127, 132}}, Box{{129, 130}, {9, 13}}}) {
    const int64_t before = bytes_read_so_far();
    EXPECT_EQ(Checkpoint(folder_).read("t", box), whole.slice(box));
    EXPECT_LT(bytes_read_so_far() - before, fs::file_size(folder_ / "index.bin") / 20);
  }
  EXPECT_EQ(Checkpoint(folder_).read("t", whole_box(whole.shape())), whole);
}

TEST_F(Checkpoints, AnotherCheckpointsIndexIsRefused) {
  save_sample(folder_ / "other");
  save(folder_, {{}});
  scratch_.write("index.bin", file_contents(folder_ / "other/index.bin"));
  EXPECT_THAT(verifying(), refuses("index.bin", "another checkpoint"));
}

TEST_F(Checkpoints, OnlyAnUntrainedTensorMayBeInfiniteAndNoneNaN) {
  int number = 0;
  for (DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const double value : {-65504.0F, INFINITY, -INFINITY, NAN, -NAN}) {
      for (const PortNames& untrained : {PortNames(), PortNames{"t"}}) {
        const fs::path folder = checkpoint_folder(folder_, ++number);
        const Array array(dtype, {3}, {0, 1, value});
        save_rank(
            folder, 0,
            [&](const auto& take) {
              take(piece_of("t", array, {{0, 3}}));
            },
            untrained);
        commit_checkpoint(folder, 1, {});
        const bool sound = untrained.empty() ? std::isfinite(value) : !std::isnan(value);
        Checkpoint checkpoint(folder);
        EXPECT_EQ(checkpoint.not_finite(), sound ? "" : "t") << number;
        checkpoint.require_finite(untrained);
        const auto reading = [&] { return checkpoint.read("t", {{0, 3}}); };
        if (sound) {
          EXPECT_EQ(reading(), array);
        } else {
          EXPECT_THAT(reading, refuses("rank-00000-0", "not finite")) << number;
        }
      }
    }
  }
}

TEST_F(Checkpoints, AFlippedByteOrATruncationAnywhereIsNamed) {
  save_sample(folder_);
  for (const char* name : {"manifest.json", "index.bin", "rank-00001-0.safetensors"}) {
    const std::string sound = file_contents(folder_ / name);
    const size_t stride = name == std::string("index.bin") ? 7 : 1;
    for (size_t at = 0; at < sound.size();
         at += sound.compare(at, 200, std::string(200, ' ')) == 0 ? 199 : stride) {
      std::string damaged = sound;
      damaged[at] ^= 1;
      scratch_.write(name, damaged);
      ASSERT_THAT(verifying(), refuses(name)) << at;
      scratch_.write(name, sound.substr(0, at));
      ASSERT_THAT(verifying(), refuses(name)) << at;
    }
    scratch_.write(name, sound);
  }
  expect_sample(folder_);
}

TEST_F(Checkpoints, AManifestCannotNameAFileElsewhere) {
  save_sample(folder_);
  std::string name = "rank-00000-0.safetensors";
  for (const std::string& other : {"../" + name, (folder_ / name).string(), std::string("..")}) {
    edit("manifest.json", name, other);
    name = other;
    EXPECT_THAT(verifying(), refuses(other, "own folder"));
  }
}

TEST_F(Checkpoints, ANewerOrForeignManifestIsRefused) {
  EXPECT_THAT(verifying(), refuses("manifest.json", "No such file"));
  scratch_.write("manifest.json",
                 R"({"format": "shardwright-checkpoint", "version": 3, "step": {}})");
  EXPECT_THAT(verifying(), refuses<LaterFormat>("format version 3", "up to 2"));
  for (const std::string& text :
       {std::string(R"({"name": "an app"})"), std::string(), std::string(100000, '[')}) {
    scratch_.write("manifest.json", text);
    EXPECT_THAT(verifying(), refuses("not the manifest"));
  }
}

TEST_F(Checkpoints, NothingIsCommittedUnlessEachElementIsThereOnce) {
  const Array whole = counting(DType::kFloat32, {4});
  const auto part = [&](int64_t begin, int64_t end) {
    return std::vector{piece_of("t", whole, {{begin, end}})};
  };
  save_ranks(folder_, {part(0, 4)});
  EXPECT_THAT(committing(2), refuses<Error>("incomplete", "rank-00001"));
  save_ranks(folder_, {part(0, 2), part(3, 4)});
  EXPECT_THAT(committing(2), refuses<Error>("\"t\"", "gap"));
  save_ranks(folder_, {part(0, 2), part(1, 3)});
  EXPECT_THAT(committing(2), refuses<Error>("\"t\"", "overlap"));
  save_ranks(folder_, {part(0, 2), {piece_of("t", whole.cast(DType::kFloat64), {{2, 4}})}});
  EXPECT_THAT(committing(2), refuses<Error>("disagree"));
  EXPECT_FALSE(fs::exists(folder_ / "manifest.json"));
}

TEST_F(Checkpoints, ACommittedOneIsNeverOverwritten) {
  save_sample(folder_);
  EXPECT_THAT([&] { save_ranks(folder_, {{}}); }, refuses<Error>("already holds"));
  EXPECT_THAT(committing(3), refuses<Error>("already holds"));
  expect_sample(folder_);
}

TEST_F(Checkpoints, AFailedWriteIsNamedAndCannotBeCommitted) {
  const Ranks ranks = {{piece_of("t", counting(DType::kFloat32, {9000}), {{0, 9000}})}};
  save_ranks(folder_, ranks);
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small = {20000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  std::string message;
  try {
    save_ranks(folder_, ranks);
  } catch (const Error& error) {
    message = error.what();
  }
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(message, testing::HasSubstr("rank-00000-0.safetensors\": File too large"));
  EXPECT_THAT(committing(1), refuses<Error>("incomplete"));
}

}  // namespace
}  // namespace shardwright::internal
