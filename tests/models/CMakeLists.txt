shardwright_test(models SOURCES *.cc USES shardwright_runtime shardwright_models)
