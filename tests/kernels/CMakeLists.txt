shardwright_test(kernels SOURCES *.cc USES shardwright_kernels)
