# Looks for the CUDA Toolkit, cuDNN and NCCL. SHARDWRIGHT_HAS_CUDA says whether all are there.

option(SHARDWRIGHT_CUDA "Build the CUDA back end where NVIDIA's libraries are installed" ON)
set(SHARDWRIGHT_HAS_CUDA OFF)
if(NOT SHARDWRIGHT_CUDA)
  return()
endif()

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND)
  message(STATUS "No CUDA back end: there is no CUDA Toolkit")
  return()
elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
  message(NOTICE "No CUDA back end: it needs CUDA Toolkit 12.8 or later, not ${CUDAToolkit_VERSION}")
  return()
endif()

foreach(name cudnn nccl)
  string(TOUPPER ${name} NAME)
  find_path(${NAME}_INCLUDE_DIR ${name}.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(${NAME}_LIBRARY ${name} HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(NOT ${NAME}_INCLUDE_DIR OR NOT ${NAME}_LIBRARY)
    message(NOTICE "No CUDA back end: ${name}.h or lib${name}.so is missing. Install it, or add "
      "its folder to CMAKE_PREFIX_PATH.")
    return()
  endif()
  add_library(nvidia::${name} SHARED IMPORTED)
  set_target_properties(nvidia::${name} PROPERTIES
    IMPORTED_LOCATION ${${NAME}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${NAME}_INCLUDE_DIR})
endforeach()

# cuDNN's C++ front end is a set of headers, which every build of this wheel carries.
set(frontend_version 1.23.0)
set(frontend_folder ${PROJECT_BINARY_DIR}/cudnn-frontend-${frontend_version})
set(CUDNN_FRONTEND_INCLUDE_DIR ${frontend_folder}/include CACHE PATH "Holds cudnn_frontend.h")
if(NOT EXISTS ${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend.h)
  # An isolated `pip install` hides pip itself through PYTHONPATH.
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
      python3 -m pip download --quiet --disable-pip-version-check --no-deps
      --only-binary :all: --python-version 3.11 --dest ${frontend_folder}
      nvidia-cudnn-frontend==${frontend_version}
    RESULT_VARIABLE failed)
  if(failed)
    message(NOTICE "No CUDA back end: pip could not fetch nvidia-cudnn-frontend "
      "${frontend_version}. Set CUDNN_FRONTEND_INCLUDE_DIR to a copy of its headers.")
    return()
  endif()
  file(GLOB wheel ${frontend_folder}/*.whl)
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${frontend_folder} PATTERNS include)
  set(CUDNN_FRONTEND_INCLUDE_DIR ${frontend_folder}/include CACHE PATH "" FORCE)
endif()

set(SHARDWRIGHT_HAS_CUDA ON)
message(STATUS "CUDA back end: Toolkit ${CUDAToolkit_VERSION}")

# shardwright_module(NAME SOURCES files... USES libraries...) makes lib/libshardwright_NAME.so,
# which core/module.h loads. Its search path is a RUNPATH, which LD_LIBRARY_PATH overrides.
function(shardwright_module name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(shardwright_${name} MODULE ${ARG_SOURCES})
  target_link_libraries(shardwright_${name} PRIVATE ${ARG_USES} CUDA::cudart)
  target_link_options(shardwright_${name} PRIVATE
    LINKER:--as-needed,--no-undefined,--enable-new-dtags,--exclude-libs,ALL)
  install(TARGETS shardwright_${name} DESTINATION lib COMPONENT runtime)
endfunction()
