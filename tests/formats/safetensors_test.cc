#include "core/io/safetensors.h"

#include <gmock/gmock.h>

#include "tests/files.h"

namespace shardwright::internal {
namespace {

TEST(Safetensors, EveryTypeIsStoredUnderTheFormatsOwnName) {
  const std::vector<std::pair<std::string, std::string>> names = {
      {"uint64", "U64"},  {"int64", "I64"},     {"float64", "F64"}, {"uint32", "U32"},
      {"int32", "I32"},   {"float32", "F32"},   {"uint16", "U16"},  {"int16", "I16"},
      {"float16", "F16"}, {"bfloat16", "BF16"}, {"uint8", "U8"},    {"int8", "I8"},
      {"bool", "BOOL"}};
  const auto sample = [](const std::string& name) {
    return Array(dtype_named(name), {3}, {0, 1, 100});
  };
  const ScratchFolder folder;
  const std::filesystem::path path = folder.write("all.safetensors", "");
  SafetensorsWriter writer(path, 2048);
  for (const auto& [ours, theirs] : names) ASSERT_TRUE(writer.try_add(ours, sample(ours)));
  const std::string header = writer.finish();

  const SafetensorsFile file(MappedFile(path), path);
  for (const auto& [ours, theirs] : names) {
    EXPECT_THAT(header, testing::HasSubstr(ours + R"(":{"dtype":")" + theirs + '"'));
    const auto& [type, bytes] = file.entries().at(ours);
    EXPECT_EQ(Array::from_bytes(type.dtype, type.shape, std::as_bytes(std::span(bytes))),
              sample(ours));
  }
}

}  // namespace
}  // namespace shardwright::internal
