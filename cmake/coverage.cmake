# For `make gpu-coverage`: counts the lines that run in the CUDA and NCCL code, and no others.

option(SHARDWRIGHT_COVERAGE "Compile kernels/cuda and comm/nccl for gcov" OFF)
if(SHARDWRIGHT_COVERAGE)
  add_link_options(--coverage)
endif()

# Called once the folders have been added.
function(shardwright_count_gpu_lines)
  file(GLOB_RECURSE sources kernels/cuda/*.cc comm/nccl/*.cc)
  set_property(SOURCE ${sources} DIRECTORY kernels kernels/cuda comm
    APPEND PROPERTY COMPILE_OPTIONS --coverage -fprofile-update=atomic -O0)
endfunction()
