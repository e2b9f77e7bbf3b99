shardwright_pytest(cluster)

add_library(test_faults MODULE faults.cc)
target_link_libraries(test_faults PRIVATE ${CMAKE_DL_LIBS})

if(SHARDWRIGHT_HAS_CUDA)
  # Preloaded, it stands for NVIDIA's driver, runtime and NCCL.
  add_library(test_nvidia SHARED nvidia_double.cc)
  target_include_directories(test_nvidia PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_link_options(test_nvidia PRIVATE LINKER:-soname,libcuda.so.1)
  set_target_properties(test_nvidia PROPERTIES NO_SONAME ON)

  add_library(test_gpu MODULE gpu_double.cc)
  target_link_libraries(test_gpu PRIVATE shardwright_kernels CUDA::cudart)
  target_link_options(test_gpu PRIVATE LINKER:--exclude-libs,ALL)

  # The bundle takes what is in lib/, where these could be mistaken for the real ones.
  set_target_properties(test_nvidia test_gpu PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()
set_target_properties(test_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
