shardwright_test(cuda SOURCES *.cc ../kernels/generated_cases.cc ../kernels/generated_harness.cc
  ../oracle/op_cases.cc ../oracle/oracle.cc
  USES fake_gpu_emulator shardwright_runtime shardwright_models nlohmann_json::nlohmann_json)
if(SHARDWRIGHT_HAS_CUDA)
  target_sources(cuda_test PRIVATE toolkit/nvrtc_test.cc toolkit/scheduled_test.cc)
  target_link_libraries(cuda_test PRIVATE shardwright_nvrtc)
  add_dependencies(cuda_test shardwright_cuda shardwright_cusolver)
endif()
