cmake_minimum_required(VERSION 3.25)
project(Shardwright VERSION 0.4.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# A build folder and an installation both have bin/ and lib/, so one search path serves both.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

option(SHARDWRIGHT_PYTHON "Build the Python package for Python_EXECUTABLE" OFF)
option(SHARDWRIGHT_TESTS "Build the tests, the benchmarks and the examples" ON)

include(cmake/dependencies.cmake)
include(cmake/folders.cmake)
include(cmake/cuda.cmake)
include(cmake/coverage.cmake)

foreach(folder proto core kernels parallel comm runtime models launcher)
  add_subdirectory(${folder})
endforeach()
if(SHARDWRIGHT_COVERAGE)
  shardwright_count_gpu_lines()
endif()
include(cmake/install.cmake)
if(SHARDWRIGHT_PYTHON)
  add_subdirectory(python)
endif()
if(SHARDWRIGHT_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()

# What `make` builds: all that can be installed.
add_custom_target(command)
foreach(target shardwright shardwright_shared shardwright_cuda shardwright_cusolver shardwright_nccl
    shardwright_python)
  if(TARGET ${target})
    add_dependencies(command ${target})
  endif()
endforeach()
