# The OpenMP build of OpenBLAS: it starts no threads of its own until asked, and, unlike the serial
# build, may be called from several threads at once.
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas-openmp openblas REQUIRED)
find_library(OPENBLAS_LIBRARY openblas PATH_SUFFIXES openblas-openmp REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc */*.cc)
list(FILTER sources EXCLUDE REGEX "/cuda/[^/]*$")
shardwright_library(kernels SOURCES ${sources}
  USES shardwright_core ${LAPACKE_LIBRARY} ${OPENBLAS_LIBRARY} ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(shardwright_kernels SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})

# Their loops become vector code only with these, in any build type. None changes a NaN's fate.
set_source_files_properties(cpu/softmax_rows.cc cpu/convolution.cc cpu/winograd.cc
  cpu/small_product.cc
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math")

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cuda/CMakeLists.txt)
  add_subdirectory(cuda)
endif()
