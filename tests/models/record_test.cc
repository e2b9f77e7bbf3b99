// A record of version 1 may hold a config that `transformers` reads otherwise than it was trained.
#include "models/hf/record.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

namespace shardwright::internal::hf {
namespace {

using Json = nlohmann::json;

// Version 1 scaled these rotations with a theta of 500, and gave both layers the window.
constexpr const char* kAsGiven = R"({
  "model_type": "mistral", "vocab_size": 8, "sliding_window": 3,
  "layer_types": ["full_attention", "sliding_attention"],
  "rope_parameters": {"rope_type": "default", "rope_theta": 500},
  "rope_scaling": {"rope_type": "linear", "factor": 2}})";
constexpr const char* kAsTrained = R"({
  "model_type": "mistral", "vocab_size": 8, "sliding_window": 3, "rope_theta": 500,
  "rope_scaling": {"rope_type": "linear", "factor": 2}})";

TEST(Record, OfVersionOneIsExportedAndResumedAsItWasTrained) {
  const Json given = Json::parse(kAsGiven);
  const Json trained = Json::parse(kAsTrained);
  const Json old_record = {{"version", 1}, {"config", given}};
  EXPECT_EQ(config_in(old_record), trained);
  EXPECT_EQ(config_to_continue(given, old_record.dump()), trained);

  // The first resume writes a record of version 2, and the folder's config is still the same.
  const Json resumed = {{"version", 2}, {"config", trained}};
  EXPECT_EQ(config_to_continue(given, resumed.dump()), trained);
  EXPECT_EQ(config_to_continue(given, ""), given);
}

}  // namespace
}  // namespace shardwright::internal::hf
