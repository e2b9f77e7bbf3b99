find_library(XXHASH_LIBRARY xxhash REQUIRED)
shardwright_library(core SOURCES *.cc ops/*.cc passes/*.cc USES shardwright_proto ${XXHASH_LIBRARY})
