shardwright_test(parallel SOURCES *.cc USES shardwright_runtime shardwright_models)
