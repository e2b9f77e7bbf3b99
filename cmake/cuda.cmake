# Looks for the CUDA Toolkit, cuDNN and NCCL. SHARDWRIGHT_HAS_CUDA says whether all are there.

set(SHARDWRIGHT_CUDA ON CACHE STRING
  "Build the CUDA back end: ON where NVIDIA's libraries are installed, OFF, or REQUIRED")
set(SHARDWRIGHT_HAS_CUDA OFF)

# Says why on standard error, since `make` hides CMake's other output.
function(go_without_cuda)
  list(JOIN ARGV "" why)
  if(SHARDWRIGHT_CUDA STREQUAL "REQUIRED")
    message(FATAL_ERROR "SHARDWRIGHT_CUDA is REQUIRED, but ${why}")
  endif()
  set(text "This build has no CUDA back end, and cannot use GPUs: ${why}")
  message(NOTICE "${text}")
  # pip hides all the output of a build that succeeds. With no terminal, this does nothing.
  if(SKBUILD)
    execute_process(COMMAND sh -c "printf '\\n%s\\n' \"$0\" >/dev/tty" "${text}" ERROR_QUIET)
  endif()
endfunction()

if(NOT SHARDWRIGHT_CUDA)
  go_without_cuda("SHARDWRIGHT_CUDA is OFF.")
  return()
endif()

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND)
  go_without_cuda("there is no CUDA Toolkit. Put its nvcc on PATH, or set CUDAToolkit_ROOT.")
  return()
elseif(CUDAToolkit_VERSION VERSION_LESS 12.8)
  go_without_cuda("it needs CUDA Toolkit 12.8 or later, not ${CUDAToolkit_VERSION}.")
  return()
endif()

# An isolated `pip install` hides the installed packages, and pip itself, through these variables.
set(unisolated ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE)

# cuDNN and NCCL are often only pip packages, which have their headers too.
set(python_folders)
foreach(python ${Python_EXECUTABLE} python3)
  execute_process(COMMAND ${unisolated} ${python} -c "import sys\nprint(*sys.path, sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(APPEND python_folders ${folders})
endforeach()

function(validate_cudnn result folder)
  # Where there is no such file, it is left to the module to check the library that it gets.
  if(NOT EXISTS ${folder}/cudnn_version.h)
    return()
  endif()
  file(STRINGS ${folder}/cudnn_version.h lines REGEX "^#define CUDNN_(MAJOR|MINOR|PATCHLEVEL) ")
  string(REGEX MATCHALL "[0-9]+" version "${lines}")
  list(JOIN version "." version)
  if(version VERSION_LESS 9.15.1)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Makes the target nvidia::NAME, if it finds the header and the library.
function(find_nvidia_library name major)
  string(TOUPPER ${name} NAME)
  list(TRANSFORM python_folders APPEND /nvidia/${name}/include OUTPUT_VARIABLE packages)
  find_path(${NAME}_INCLUDE_DIR ${name}.h ${ARGN} HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${packages})
  if(NOT ${NAME}_INCLUDE_DIR)
    return()
  endif()
  find_library(${NAME}_LIBRARY NAMES ${name} lib${name}.so.${major} NAMES_PER_DIR
    HINTS ${${NAME}_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
  if(${NAME}_LIBRARY)
    add_library(nvidia::${name} SHARED IMPORTED)
    set_target_properties(nvidia::${name} PROPERTIES
      IMPORTED_LOCATION ${${NAME}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${NAME}_INCLUDE_DIR})
  endif()
endfunction()

find_nvidia_library(cudnn 9 VALIDATOR validate_cudnn)
find_nvidia_library(nccl 2)
set(remedy "Add its folder to CMAKE_PREFIX_PATH, or pip install")
if(NOT TARGET nvidia::cudnn)
  go_without_cuda("there is no cuDNN 9.15.1 or later. "
    "${remedy} nvidia-cudnn-cu${CUDAToolkit_VERSION_MAJOR}.")
  return()
elseif(NOT TARGET nvidia::nccl)
  go_without_cuda("there is no NCCL. ${remedy} nvidia-nccl-cu${CUDAToolkit_VERSION_MAJOR}.")
  return()
endif()

# cuDNN's C++ front end is a set of headers, which every build of this wheel carries.
set(frontend_version 1.23.0)
set(frontend_folder ${PROJECT_BINARY_DIR}/cudnn-frontend-${frontend_version})
set(CUDNN_FRONTEND_INCLUDE_DIR ${frontend_folder}/include CACHE PATH "Holds cudnn_frontend.h")
if(NOT EXISTS ${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend.h)
  execute_process(
    COMMAND ${unisolated} python3 -m pip download --quiet --disable-pip-version-check --no-deps
      --only-binary :all: --python-version 3.11 --dest ${frontend_folder}
      nvidia-cudnn-frontend==${frontend_version}
    RESULT_VARIABLE failed)
  if(failed)
    go_without_cuda("pip could not fetch nvidia-cudnn-frontend "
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
# which core/io/shared_library.h loads. Its RUNPATH records where the build found NVIDIA's libraries.
function(shardwright_module name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(shardwright_${name} MODULE ${ARG_SOURCES})
  target_link_libraries(shardwright_${name} PRIVATE ${ARG_USES} CUDA::cudart)
  target_link_options(shardwright_${name} PRIVATE
    LINKER:--as-needed,--no-undefined,--enable-new-dtags,--exclude-libs,ALL)
  install(TARGETS shardwright_${name} DESTINATION lib COMPONENT runtime)
endfunction()
