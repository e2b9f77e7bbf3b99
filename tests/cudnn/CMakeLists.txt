if(NOT SHARDWRIGHT_HAS_CUDA)
  return()
endif()

add_library(cudnn_acceptance STATIC acceptance.cc)
target_link_libraries(cudnn_acceptance PUBLIC shardwright_parallel CUDA::cudart)
add_dependencies(cudnn_acceptance shardwright_cuda)

shardwright_test(cudnn
  SOURCES *_test.cc ../cuda/attention_masks.cc ../cuda/emulator.cc ../cuda/harness.cc
  ../cuda/library_calls.cc
  USES cudnn_acceptance fake_gpu_emulator shardwright_models nvidia::cudnn)
shardwright_on_fake_gpus(cudnn_test 1 Acceptance.*-*.Sweep* CudnnCall.* CudnnStandIn.*
  CudnnMasks.*-*.Sweep*)

# For the examples, which tests/gpu/test_cudnn_examples.py builds.
add_executable(cudnn_accepts accepts_main.cc)
target_link_libraries(cudnn_accepts PRIVATE cudnn_acceptance)
