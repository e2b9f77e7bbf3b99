shardwright_library(parallel SOURCES *.cc USES shardwright_kernels shardwright_proto)
