shardwright_library(parallel SOURCES *.cc */*.cc
  USES shardwright_kernels shardwright_proto)
target_link_libraries(shardwright_parallel PRIVATE PkgConfig::TOML absl::strings)
