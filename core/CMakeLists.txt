shardwright_library(core SOURCES *.cc ops/*.cc passes/*.cc
  USES shardwright_proto absl::inlined_vector ${XXHASH_LIBRARY})
