shardwright_test(formats SOURCES *.cc USES shardwright_runtime)
