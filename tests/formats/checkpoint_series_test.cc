#include <fcntl.h>

#include <cmath>
#include <cstdio>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/series.h"
#include "tests/files.h"
#include "tests/formats/refusal.h"

namespace {

std::function<void()> after_rename;
bool loses_answers = false;

}  // namespace

// This takes the place of the C library's in the whole program.
extern "C" int rename(const char* from, const char* to) noexcept {
  const int result = renameat(AT_FDCWD, from, AT_FDCWD, to);
  if (result != 0) return result;
  if (after_rename) after_rename();
  if (!loses_answers || !std::filesystem::is_directory(to)) return 0;
  errno = ENOENT;
  return -1;
}

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using testing::Pair;

// The step of each checkpoint, and the value of its weight.
using Line = std::vector<std::pair<int64_t, double>>;

void save_weight(const fs::path& draft, double weight) {
  save_rank(draft, 0, [&](const auto& take) {
    take({"w", {}, {}, Array(DType::kFloat32, {}, {weight})});
  });
}

void publish(const fs::path& out, const RunState& state, double weight, bool starts_line = false) {
  const fs::path draft = draft_folder(out);
  save_weight(draft, weight);
  publish_checkpoint(out, draft, 1, state, starts_line);
}

double weight_in(const fs::path& folder) { return Checkpoint(folder).read("w", {}).get(0); }

Line line_of(const fs::path& out) {
  Line line;
  for (const fs::path& folder : list_checkpoints(out))
    line.emplace_back(Checkpoint(folder).state().step, weight_in(folder));
  return line;
}

std::multiset<double> weights_aside(const fs::path& out) {
  std::multiset<double> weights;
  for (const std::string& name : checkpoints_aside(out))
    weights.insert(weight_in(out / "checkpoints" / name));
  return weights;
}

class Series : public testing::Test {
 protected:
  // Copies of the run as a crash after each rename would have left it.
  std::vector<fs::path> crashes_of(const std::function<void()>& action) {
    std::vector<fs::path> copies;
    after_rename = [&] {
      copies.push_back(scratch_.path() / random_name());
      fs::copy(out_, copies.back(), fs::copy_options::recursive);
    };
    EXPECT_NO_THROW(action());
    after_rename = nullptr;
    return copies;
  }

  void publish_steps(std::initializer_list<int> steps) {
    for (const int step : steps) publish(out_, {.step = step}, step);
  }

  const ScratchFolder scratch_;
  const fs::path out_ = scratch_.path() / "run";
};

TEST_F(Series, ARollbackHoldsAfterACrashAtAnyRename) {
  publish_steps({10, 20, 30, 40});
  const Line before = line_of(out_);
  std::set<Line> seen;
  const Line after = {{20, -1}, {10, 10}};
  for (const fs::path& run : crashes_of([&] { publish(out_, {.step = 20}, -1, true); })) {
    const Line line = line_of(run);
    seen.insert(line);
    EXPECT_EQ(weight_in(find_checkpoint(run)), line[0].second);
    if (line == before) continue;
    prune_checkpoints(run, 1);
    publish(run, {.step = 30}, -2);
    sweep_checkpoints(run);
    EXPECT_EQ(line_of(run), (Line{{30, -2}, {20, -1}}));
    EXPECT_THAT(weights_aside(run), ElementsAre(20, 30, 40));
  }
  EXPECT_EQ(seen, (std::set{before, after}));
}

TEST_F(Series, EachAbandonedLineIsKeptButNoCopyOfWhatWasLoaded) {
  publish_steps({10, 20});
  publish(out_, {.step = 10}, 10, true);
  publish(out_, {.step = 20}, 21);
  publish(out_, {.step = 10}, 10, true);
  EXPECT_THAT(line_of(out_), ElementsAre(Pair(10, 10)));
  EXPECT_THAT(weights_aside(out_), ElementsAre(20, 21));
}

TEST_F(Series, AStepSavedAgainIsTheOldOrTheNewAfterACrash) {
  publish_steps({1, 2});
  std::set<Line> seen;
  for (const fs::path& run : crashes_of([&] { publish(out_, {.step = 2}, -1); })) {
    const Line line = line_of(run);
    seen.insert(line);
    sweep_checkpoints(run);
    settle_checkpoints(run);
    EXPECT_EQ(line_of(run), line);
    EXPECT_THAT(names_in(run / "checkpoints"), ElementsAre("step-00000001", "step-00000002"));
  }
  EXPECT_EQ(seen, (std::set{Line{{2, 2}, {1, 1}}, Line{{2, -1}, {1, 1}}}));
}

TEST_F(Series, AUsersFolderHoldsTheOldOrTheNewAfterACrash) {
  const auto save = [&](const fs::path& folder, double weight) {
    CheckpointDraft draft(folder);
    save_weight(draft.path(), weight);
    draft.commit(1, {});
  };
  for (const fs::path& folder : crashes_of([&] { save(out_, 1); })) save(folder, 3);
  std::set<double> seen;
  for (const fs::path& folder : crashes_of([&] { save(out_, 2); })) {
    Checkpoint(folder).verify();
    seen.insert(weight_in(folder));
  }
  EXPECT_THAT(seen, ElementsAre(1, 2));
  EXPECT_THAT([&] { save(out_, NAN); }, refuses("\"w\" is not finite", "new folder"));
  EXPECT_EQ(weight_in(out_), 2);
  EXPECT_THAT(names_in(out_),
              ElementsAre("index.1.bin", "manifest.json", "rank-00000-0.1.safetensors"));
}

TEST_F(Series, ARenameWhoseAnswerWasLostCounts) {
  loses_answers = true;
  EXPECT_NO_THROW(publish_steps({1, 2, 2}));
  loses_answers = false;
  EXPECT_EQ(line_of(out_), (Line{{2, 2}, {1, 1}}));
}

TEST_F(Series, TimedOnesAreCountedApart) {
  for (int step = 1; step <= 8; ++step) {
    publish(out_, {.step = step, .is_timed = step != 1 && step != 3}, step);
    if (step == 3) publish(out_, {.step = 3, .is_timed = true}, 3);
    if (step == 4) publish(out_, {.step = 4}, 4);
    prune_checkpoints(out_, 0);
  }
  EXPECT_EQ(line_of(out_), (Line{{8, 8}, {7, 7}, {4, 4}, {3, 3}, {1, 1}}));
  prune_checkpoints(out_, 1);
  EXPECT_EQ(line_of(out_), (Line{{8, 8}, {7, 7}, {4, 4}}));
}

TEST_F(Series, OnlyASoundOneTakesThePlaceOfAnother) {
  publish_steps({1, 2, 3});
  for (const bool starts_line : {false, true}) {
    EXPECT_THAT([&] { publish(out_, {.step = 2}, INFINITY, starts_line); },
                refuses<Error>("\"w\" is not finite"));
  }
  fs::resize_file(checkpoint_folder(out_, 3) / "manifest.json", 100);
  prune_checkpoints(out_, 1);
  sweep_checkpoints(out_);
  EXPECT_THAT(names_in(out_ / "checkpoints"), ElementsAre("step-00000002", "step-00000003"));
  EXPECT_EQ(weight_in(checkpoint_folder(out_, 2)), 2);
}

TEST_F(Series, ARunsFolderStandsForItsNewestSoundCheckpoint) {
  publish_steps({1, 2, 3});
  save_weight(checkpoint_folder(out_, 4), NAN);
  commit_checkpoint(checkpoint_folder(out_, 4), 1, {.step = 4});
  fs::remove(checkpoint_folder(out_, 3) / "manifest.json");
  fs::resize_file(checkpoint_folder(out_, 2) / "rank-00000-0.safetensors", 100);
  int warnings = 0;
  EXPECT_EQ(find_checkpoint(out_, [&](std::string_view) { ++warnings; }),
            checkpoint_folder(out_, 1));
  EXPECT_EQ(warnings, 3);
  fs::remove_all(checkpoint_folder(out_, 1));
  EXPECT_THAT([&] { find_checkpoint(out_); },
              refuses("no sound checkpoint", "not finite", "No such file", "has 100 bytes"));
}

}  // namespace
}  // namespace shardwright::internal
