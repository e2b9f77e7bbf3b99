find_package(nlohmann_json REQUIRED)
shardwright_test(oracle SOURCES *.cc
  USES shardwright_runtime shardwright_models nlohmann_json::nlohmann_json)
