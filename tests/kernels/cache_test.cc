#include "kernels/cache.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "core/base/error.h"
#include "kernels/cache_folder.h"
#include "kernels/tuning.h"
#include "tests/kernels/generated_cases.h"
#include "tests/kernels/generated_harness.h"
#include "tests/kernels/scoped_variable.h"

namespace shardwright::internal::codegen {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using ::testing::ThrowsMessage;

std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path) >> std::ws, line);
  return line;
}

class Cache : public ::testing::Test {
 protected:
  Cache() { fs::create_directories(root_); }
  ~Cache() override { fs::remove_all(root_); }

  // The entry for `key`, which holds the key. Each time that it is produced, the log grows.
  fs::path entry(const std::string& key) const {
    return cached_file(key, ".txt", [&](const fs::path& temporary) {
      std::ofstream(root_ / "log", std::ios::app) << '.';
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      std::ofstream(temporary) << key;
    });
  }

  size_t productions() const { return first_line(root_ / "log").size(); }

  // Makes it look as if the entry had last been used that many hours ago.
  static fs::path aged(const fs::path& entry, int hours) {
    const auto then = fs::file_time_type::clock::now() - std::chrono::hours(hours);
    for (const std::string& file : {entry.string(), entry.string() + ".sum"})
      fs::last_write_time(file, then);
    return entry;
  }

  std::vector<fs::path> libraries() const {
    std::vector<fs::path> paths;
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(root_)) {
      if (file.path().extension() == ".so") paths.push_back(file.path());
    }
    return paths;
  }

  // The name would go wrong in a shell.
  fs::path root_ = fs::path(::testing::TempDir()) / fmt::format("kernel cache;'$x' {}", getpid());
  ScopedVariable folder_{"SHARDWRIGHT_CACHE", root_ / "cache"};
  ScopedVariable caches_{"XDG_CACHE_HOME", root_ / "caches"};
  fs::path second_choice_ = root_ / "caches/shardwright/kernels-v1";
};

TEST_F(Cache, TheEnvironmentNamesTheFolder) {
  ScopedVariable home("HOME", root_ / "home");
  EXPECT_EQ(cache_folder(), root_ / "cache/kernels-v1");
  folder_.set("");
  EXPECT_EQ(cache_folder(), second_choice_);
  caches_.set(std::nullopt);
  EXPECT_EQ(cache_folder(), root_ / "home/.cache/shardwright/kernels-v1");
  EXPECT_EQ(fs::status(cache_folder()).permissions(), fs::perms::owner_all);
  home.set(std::nullopt);
  EXPECT_EQ(cache_folder(), fmt::format("/tmp/shardwright-cache-{}/kernels-v1", geteuid()));
}

TEST_F(Cache, AFolderThatOthersCanChangeIsPassedOver) {
  const fs::path entries = root_ / "above/cache/kernels-v1";
  fs::create_directory_symlink(root_ / "above", root_ / "link");
  fs::create_directories(entries);
  folder_.set(root_ / "link/cache");
  for (const fs::path& folder : {entries, entries.parent_path(), root_ / "above"}) {
    SCOPED_TRACE(folder);
    EXPECT_EQ(cache_folder(), entries);
    chmod(folder.c_str(), 0757);
    EXPECT_EQ(cache_folder(), second_choice_);
    chmod(folder.c_str(), 01757);
    EXPECT_EQ(cache_folder(), folder == entries ? second_choice_ : entries);
    chmod(folder.c_str(), 0755);
    if (geteuid() != 0) continue;
    chmod(folder.c_str(), 0775);
    EXPECT_EQ(cache_folder(), second_choice_);
    chmod(folder.c_str(), 0755);
    ASSERT_EQ(chown(folder.c_str(), 12345, -1), 0);
    EXPECT_EQ(cache_folder(), second_choice_);
    ASSERT_EQ(chown(folder.c_str(), 0, -1), 0);
  }
}

TEST_F(Cache, AnEntryThatOthersCanChangeIsProducedAgain) {
  const mode_t mask = umask(0);
  const fs::path file = entry("a");
  entry("a");
  umask(mask);
  EXPECT_EQ(productions(), 1);
  chmod(file.c_str(), 0666);
  chmod((entry("a").string() + ".sum").c_str(), 0666);
  fs::rename(entry("a"), root_ / "elsewhere");
  fs::create_symlink(root_ / "elsewhere", file);
  EXPECT_FALSE(fs::is_symlink(entry("a")));
  EXPECT_EQ(productions(), 4);
  if (geteuid() != 0) return;
  ASSERT_EQ(chown(file.c_str(), 12345, -1), 0);
  entry("a");
  EXPECT_EQ(productions(), 5);
}

TEST_F(Cache, EvictsTheLeastRecentlyUsedButNoneInUse) {
  ScopedVariable limit("SHARDWRIGHT_CACHE_SIZE", "4.5MiB");
  const auto mebibyte = [&](char letter) { return entry(std::string(1 << 20, letter)); };
  const std::array files = {aged(mebibyte('a'), 4), aged(mebibyte('b'), 3), aged(mebibyte('c'), 2),
                            aged(mebibyte('d'), 1)};
  const auto left = [&] {
    std::string letters;
    for (const fs::path& file : files) letters += first_line(file).substr(0, 1);
    return letters;
  };
  EXPECT_EQ(left(), "abcd");
  mebibyte('a');
  mebibyte('e');
  EXPECT_EQ(left(), "ad");
  EXPECT_FALSE(fs::exists(files[1].string() + ".sum"));
  limit.set("0");
  EXPECT_TRUE(fs::exists(mebibyte('f')));
  EXPECT_EQ(left(), "a");
}

TEST_F(Cache, TheLimitIsASize) {
  ScopedVariable limit("SHARDWRIGHT_CACHE_SIZE", "");
  EXPECT_EQ(cache_limit(), 1 << 30);
  for (const auto& [text, bytes] :
       {std::pair{"123", 123}, {"500MB", 500'000'000}, {"1.5 kib", 1536}, {"2M", 2'000'000}}) {
    limit.set(text);
    EXPECT_EQ(cache_limit(), bytes);
  }
  for (const char* text : {"much", "-1", "GB", "1X", "1GiBs", "nan", "1e30"}) {
    limit.set(text);
    EXPECT_THAT(cache_limit, ThrowsMessage<ValueError>(HasSubstr(text)));
  }
}

TEST_F(Cache, ProducesEachKeyOnce) {
  for (const char* key : {"a", "b", "a", "b"}) EXPECT_EQ(first_line(entry(key)), key);
  EXPECT_EQ(productions(), 2);
}

TEST_F(Cache, NamesAndChecksumsAreStable) {
  // XXH3-128 of "abc".
  const std::string hash = "06b05ab6733a618578af5f94892f3950";
  EXPECT_EQ(entry("abc"), root_ / "cache/kernels-v1" / (hash + ".txt"));
  EXPECT_EQ(first_line(entry("abc").string() + ".sum"), hash);
}

TEST_F(Cache, OneOfManyThreadsProduces) {
  std::vector<std::jthread> threads;
  for (int k = 0; k < 8; ++k) threads.emplace_back([&] { EXPECT_EQ(first_line(entry("a")), "a"); });
  threads.clear();
  EXPECT_EQ(productions(), 1);
}

TEST_F(Cache, OneOfManyProcessesProduces) {
  std::vector<pid_t> children;
  for (int k = 0; k < 8; ++k) {
    children.push_back(fork());
    if (children.back() == 0) _exit(first_line(entry("a")) == "a" ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(productions(), 1);
}

TEST_F(Cache, ADamagedEntryIsProducedAgain) {
  fs::resize_file(entry("whole"), 2);
  std::ofstream(entry("whole")) << "whale";
  fs::remove(entry("whole"));
  EXPECT_EQ(first_line(entry("whole")), "whole");
  EXPECT_EQ(productions(), 4);
}

TEST_F(Cache, KeepsTheFastestVariantThatWorks) {
  using Times = std::vector<std::optional<double>>;
  const auto fastest = [](const std::string& key, const Times& times) {
    return fastest_variant(key, times.size(), [&](size_t variant) { return times[variant]; });
  };
  EXPECT_EQ(fastest("a", {3, std::nullopt, 1, 2}), 2);
  EXPECT_EQ(fastest("a", {1, 2, 3, 4}), 2) << "a later worker must choose alike";
  EXPECT_EQ(fastest("b", {1, 0.99}), 0) << "noise must not overrule the library";
  EXPECT_EQ(fastest("c", {std::nullopt, 5}), 1);
  EXPECT_EQ(fastest("d", {std::nullopt, std::nullopt}), 0);
}

TEST_F(Cache, AFailedProducerLeavesNoEntry) {
  const auto fail = [](const fs::path& temporary) {
    std::ofstream(temporary) << "half";
    throw Error("failed");
  };
  EXPECT_THROW(cached_file("a", ".so", fail), Error);
  EXPECT_THAT(libraries(), SizeIs(0));
}

TEST_F(Cache, AFolderThatCannotBeMadeIsPassedOver) {
  std::ofstream(root_ / "cache") << "a file";
  EXPECT_EQ(entry("a").parent_path(), second_choice_);
}

TEST_F(Cache, EqualKernelsCompileOnceAndATruncatedLibraryAgain) {
  const std::vector<Call> calls(20, bias_gelu({3, 5}));
  compile({calls[0]});
  ASSERT_THAT(libraries(), SizeIs(1));
  const fs::file_time_type written = fs::last_write_time(libraries()[0]);
  compile(calls);
  ASSERT_THAT(libraries(), SizeIs(1));
  EXPECT_TRUE(fs::last_write_time(libraries()[0]) == written);

  fs::resize_file(libraries()[0], 1000);
  expect_correct(calls[0], *compile(calls)[0], Buffers(calls[0]), 1e-6);
}

}  // namespace
}  // namespace shardwright::internal::codegen
