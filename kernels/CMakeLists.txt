# The OpenMP build of OpenBLAS: it starts no threads of its own until asked, and, unlike the serial
# build, may be called from several threads at once.
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas-openmp openblas REQUIRED)
find_library(OPENBLAS_LIBRARY openblas PATH_SUFFIXES openblas-openmp REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc */*.cc cpu/simd/*.cc cuda/handwritten/*.cc)
list(FILTER sources EXCLUDE REGEX "/cuda/[^/]*$")
shardwright_library(kernels SOURCES ${sources}
  USES shardwright_core ${LAPACKE_LIBRARY} ${OPENBLAS_LIBRARY} ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(shardwright_kernels SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})

# The CUDA module takes whole object files from this library. It must get none that leads to the
# graph's code and so to our protobuf messages, which a process may register only once.
set_source_files_properties(call_cost.cc call_loop.cc library_call.cc program.cc PROPERTIES UNITY_GROUP planning)
set_source_files_properties(cpu/thread_pool.cc library/cudnn_attention_layout.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Their loops become vector code only with these, in any build type. None changes a NaN's fate.
set_source_files_properties(cpu/attention_mask.cc cpu/attention_span.cc cpu/convolution.cc cpu/winograd.cc
  cpu/direct_convolution.cc
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math")

# Each of these names its own instruction set, so it is compiled alone. Tiles stay in registers only
# with optimisation, in any build type.
file(GLOB simd_sources cpu/simd/*.cc)
set_source_files_properties(${simd_sources}
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O2;-ffp-contract=fast")

# shardwright_table(TARGET TYPE FUNCTION HEADER globs...) gives TARGET the table FUNCTION, of the
# entries of TYPE that those sources define. See table.h.
function(shardwright_table target type function header)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set(table ${CMAKE_CURRENT_BINARY_DIR}/${function}.cc)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/write_table.cmake)
  add_custom_command(OUTPUT ${table} DEPENDS ${sources} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -DTYPE=${type} -DFUNCTION=${function} -DHEADER=${header}
      "-DSOURCES=${sources}" -DOUTPUT=${table} -P ${script})
  target_sources(${target} PRIVATE ${table})
endfunction()

shardwright_table(shardwright_kernels LibraryCallEntry library_calls kernels/library_call.h
  library/*.cc)
shardwright_table(shardwright_kernels CpuKernelEntry cpu_kernels kernels/cpu/library.h cpu/*.cc)
shardwright_table(shardwright_kernels HandwrittenEntry handwritten_kernels
  kernels/cuda/handwritten/handwritten.h cuda/handwritten/*.cc)

add_subdirectory(cuda)
