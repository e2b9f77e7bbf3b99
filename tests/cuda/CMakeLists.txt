shardwright_test(cuda SOURCES *.cc ../kernels/generated_cases.cc ../kernels/generated_harness.cc
  USES shardwright_runtime shardwright_models)
if(SHARDWRIGHT_HAS_CUDA)
  target_sources(cuda_test PRIVATE toolkit/nvrtc_test.cc)
  target_link_libraries(cuda_test PRIVATE shardwright_nvrtc)
  add_dependencies(cuda_test shardwright_cuda)
endif()
