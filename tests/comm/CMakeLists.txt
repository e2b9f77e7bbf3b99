add_library(comm_suite STATIC suite.cc)
target_link_libraries(comm_suite PUBLIC shardwright_comm shardwright_kernels)

add_executable(comm_rank rank_main.cc)
target_link_libraries(comm_rank PRIVATE comm_suite)

shardwright_test(comm SOURCES *_test.cc USES comm_suite)
add_dependencies(comm_test comm_rank)
if(SHARDWRIGHT_HAS_CUDA)
  add_dependencies(comm_rank shardwright_cuda shardwright_nccl)
endif()
shardwright_on_fake_gpus(comm_test 2 Nccl.*)
