find_package(nlohmann_json REQUIRED)
shardwright_library(runtime SOURCES */*.cc
  USES shardwright_parallel shardwright_comm nlohmann_json::nlohmann_json)
