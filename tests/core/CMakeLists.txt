shardwright_test(core SOURCES *.cc USES shardwright_runtime)
