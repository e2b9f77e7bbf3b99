# cuda_test also runs kernels in the emulator directly.
add_library(fake_gpu_emulator STATIC emulator.cc)
target_link_libraries(fake_gpu_emulator PUBLIC fmt::fmt ${CMAKE_DL_LIBS})
if(NOT SHARDWRIGHT_HAS_CUDA)
  return()
endif()

# One preloaded library stands in for all of NVIDIA's. It has the driver's name, so that dlopen
# finds it too. It stays out of lib/, which the bundle takes.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/emulator\\.cc$")
add_library(fake_gpus SHARED ${sources} ${PROJECT_SOURCE_DIR}/kernels/cache.cc
  ${PROJECT_SOURCE_DIR}/kernels/cache_folder.cc)
set_target_properties(fake_gpus PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(fake_gpus SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
target_compile_definitions(fake_gpus PRIVATE OPENBLAS_FILE="${OPENBLAS_LIBRARY}"
  CUBLASLT_SONAME="libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}"
  NVRTC_SONAME="libnvrtc.so.${CUDAToolkit_VERSION_MAJOR}")
target_link_libraries(fake_gpus PRIVATE fake_gpu_emulator ${XXHASH_LIBRARY} Threads::Threads)
target_link_options(fake_gpus PRIVATE
  LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
configure_file(with-fake-gpus.in ${PROJECT_BINARY_DIR}/bin/with-fake-gpus @ONLY)

# The stand-ins' own tests, which call NVIDIA's interfaces directly, and break their rules.
file(GLOB sources CONFIGURE_DEPENDS rules/*.cc)
add_executable(fake_gpu_test ${sources})
target_compile_options(fake_gpu_test PRIVATE -O0)
target_link_libraries(fake_gpu_test PRIVATE
  CUDA::cudart CUDA::cublasLt CUDA::nvrtc nvidia::nccl fmt::fmt GTest::gmock_main)
add_dependencies(fake_gpu_test fake_gpus)
shardwright_on_fake_gpus(fake_gpu_test 2 FakeRuntime.* FakeKernels.* FakeCublasLt.* FakeNccl.*)
