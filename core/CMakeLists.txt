find_package(nlohmann_json REQUIRED)
shardwright_library(core SOURCES */*.cc */*/*.cc
  USES shardwright_proto absl::inlined_vector nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})
