# Each folder is one library, and each folder under tests/ one test program.

include(GoogleTest)

add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers)
# GCC takes the unused half of an inlined vector for an uninitialised read.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# In a unity build, GCC takes each source for a header, whose types might be defined twice.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})

set(standard_headers
  <algorithm> <array> <chrono> <cmath> <filesystem> <functional> <map> <memory> <mutex> <numeric>
  <optional> <set> <span> <string> <unordered_map> <variant> <vector>
  <absl/container/inlined_vector.h> <fmt/format.h>)

# Two precompiled headers serve all targets: one for optimised code, and one for tests.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cc CONTENT "")
add_library(shardwright_pch OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
target_link_libraries(shardwright_pch PRIVATE fmt::fmt Threads::Threads)
target_precompile_headers(shardwright_pch PRIVATE ${standard_headers})
if(SHARDWRIGHT_TESTS)
  add_library(shardwright_test_pch OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  target_link_libraries(shardwright_test_pch PRIVATE fmt::fmt GTest::gmock)
  target_compile_options(shardwright_test_pch PRIVATE -O0)
  target_precompile_headers(shardwright_test_pch PRIVATE ${standard_headers} <gmock/gmock.h>)
endif()

# shardwright_compile_together(TARGET PCH) makes a unity build of the target: up to twelve sources of
# one folder are compiled as one file, so their headers are parsed once. The private names of a
# folder's sources must therefore differ.
function(shardwright_compile_together target pch)
  if(pch)
    # A precompiled header is valid only with the flags that made it.
    target_compile_options(${target} PRIVATE -fPIC)
    target_precompile_headers(${target} REUSE_FROM ${pch})
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    math(EXPR group "0${count_${folder}} / 12")
    math(EXPR count_${folder} "0${count_${folder}} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder}_${group})
  endforeach()
endfunction()

# shardwright_library(NAME SOURCES globs... USES libraries...) makes shardwright_NAME.
function(shardwright_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_library(shardwright_${name} STATIC ${sources})
  target_link_libraries(shardwright_${name} PUBLIC ${ARG_USES} fmt::fmt Threads::Threads)
  shardwright_compile_together(shardwright_${name} shardwright_pch)
endfunction()

# shardwright_test(NAME SOURCES globs... USES libraries...) makes NAME_test. A data/ folder beside
# it appears as share/NAME in the build folder, where tests/files.h finds it.
function(shardwright_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${ARG_USES} GTest::gmock_main)
  target_compile_options(${name}_test PRIVATE -O0)
  shardwright_compile_together(${name}_test shardwright_test_pch)
  # Each case is a test of its own, so that ctest names those that it skips.
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    TEST_FILTER -*DISABLED_*
    PROPERTIES ENVIRONMENT SHARDWRIGHT_CACHE=${PROJECT_BINARY_DIR}/kernel-cache)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}_long.cmake)
  file(GENERATE OUTPUT ${script} CONTENT "set(program \"$<TARGET_FILE:${name}_test>\")
set(tests \${${name}_test_TESTS})
set(kernel_cache \"${PROJECT_BINARY_DIR}/kernel-cache\")
include(\"${PROJECT_SOURCE_DIR}/tests/long/cases.cmake\")\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
  if(IS_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/data)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/data ${PROJECT_BINARY_DIR}/share/${name} SYMBOLIC)
  endif()
endfunction()

# shardwright_on_fake_gpus(PROGRAM GPUS FILTER...) runs the cases of each GoogleTest filter under
# with-fake-gpus, as the test PROGRAM.OnFakeGpus.FIRST_SUITE. It fails if a case skips or none runs.
function(shardwright_on_fake_gpus program gpus)
  foreach(filter ${ARGN})
    string(REGEX MATCH "^[A-Za-z]+" suite ${filter})
    set(test ${program}.OnFakeGpus.${suite})
    add_test(NAME ${test} COMMAND ${PROJECT_BINARY_DIR}/bin/with-fake-gpus ${gpus}
      $<TARGET_FILE:${program}> --gtest_filter=${filter})
    set_tests_properties(${test} PROPERTIES
      ENVIRONMENT SHARDWRIGHT_CACHE=${PROJECT_BINARY_DIR}/kernel-cache
      FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\];Running 0 tests"
      DISABLED $<NOT:$<BOOL:${SHARDWRIGHT_HAS_CUDA}>>)
  endforeach()
endfunction()

# shardwright_pytest(NAME WITH_TORCH files...) makes the test NAME.FILE of each test_FILE.py in this
# folder, and NAME.FILE.long of its cases that are marked `long`. They are listed when ctest starts.
# PyTorch takes seconds to import, so the files WITH_TORCH share the one test NAME.with_torch.
function(shardwright_pytest name)
  cmake_parse_arguments(ARG "" "" "WITH_TORCH" ${ARGN})
  if(SHARDWRIGHT_PYTHON)
    set(script ${CMAKE_CURRENT_BINARY_DIR}/pytest.cmake)
    configure_file(${PROJECT_SOURCE_DIR}/cmake/pytest.cmake.in ${script} @ONLY)
    set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
  endif()
endfunction()
