shardwright_library(models SOURCES *.cc USES shardwright_core)
