shardwright_test(cuda SOURCES *.cc ../kernels/generated_cases.cc ../kernels/generated_harness.cc
  ../oracle/op_cases.cc ../oracle/oracle.cc
  USES fake_gpu_emulator shardwright_runtime shardwright_models nlohmann_json::nlohmann_json)
if(SHARDWRIGHT_HAS_CUDA)
  target_sources(cuda_test PRIVATE toolkit/nvrtc_test.cc toolkit/scheduled_test.cc)
  target_link_libraries(cuda_test PRIVATE shardwright_nvrtc)
  add_dependencies(cuda_test shardwright_cuda shardwright_cusolver)
  # tests/long/test_gpu_cases.py has the others.
  shardwright_on_fake_gpus(cuda_test 1
    CompiledCall.*/Gpu:LibraryCall.*:Memory.*:Graphs.*:Queue.*:Cusolver.*:InvalidCall.*
    Refused.*:RefusedStep.TrainsWithNeither*:ScatterAdd.Sums*/Gpu Tuning.* ChunkedLoss.*/Gpu
    OddSizes.*/Gpu:LargeMatmul.* AttentionCall.With*:AttentionCall.Causal*:AttentionInAStep.With*)
endif()
