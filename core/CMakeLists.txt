shardwright_library(core SOURCES *.cc ops/*.cc)
