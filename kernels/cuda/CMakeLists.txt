target_sources(shardwright_kernels PRIVATE source.cc)
if(NOT SHARDWRIGHT_HAS_CUDA)
  target_sources(shardwright_kernels PRIVATE absent.cc)
  return()
endif()
target_sources(shardwright_kernels PRIVATE load.cc)

# Apart from the module, so that tests can compile kernels on a host with no GPU.
add_library(shardwright_nvrtc STATIC compile.cc resources.cc)
target_link_libraries(shardwright_nvrtc PUBLIC shardwright_kernels CUDA::nvrtc)

# The module has every source here that no other target takes.
file(GLOB module_sources CONFIGURE_DEPENDS *.cc)
list(FILTER module_sources EXCLUDE REGEX "/(source|absent|load|compile|resources|cusolver)\\.cc$")
shardwright_module(cuda SOURCES ${module_sources}
  USES shardwright_nvrtc CUDA::cublasLt nvidia::cudnn)
shardwright_table(shardwright_cuda VendorEntry vendor_kernels kernels/cuda/kernels.h *.cc)
target_include_directories(shardwright_cuda SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
# Optimising the front end triples its compile time, and it only builds descriptors.
set_source_files_properties(cudnn.cc PROPERTIES
  COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)

shardwright_module(cusolver SOURCES cusolver.cc gpu.cc USES shardwright_core CUDA::cusolver)
