shardwright_test(oracle SOURCES *.cc USES shardwright_runtime shardwright_models)
