# libshardwright.so, which programs and the Python package link, and what `cmake --install` copies.
# The component `runtime` is also in the wheel, and `development` is what find_package reads.

include(CMakePackageConfigHelpers)

add_library(shardwright_shared SHARED)
add_library(Shardwright::shardwright ALIAS shardwright_shared)
foreach(folder core kernels parallel comm runtime models launcher)
  target_sources(shardwright_shared PRIVATE $<TARGET_OBJECTS:shardwright_${folder}>)
  target_link_libraries(shardwright_shared PRIVATE shardwright_${folder})
endforeach()
set_target_properties(shardwright_shared PROPERTIES OUTPUT_NAME shardwright EXPORT_NAME shardwright)
# Calls within the library bind when it is linked, which shortens its loading.
target_link_options(shardwright_shared PRIVATE LINKER:--no-undefined,-Bsymbolic-functions)
target_compile_features(shardwright_shared INTERFACE cxx_std_20)
target_include_directories(shardwright_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<INSTALL_INTERFACE:include>
  $<INSTALL_INTERFACE:include/shardwright>)

set(umbrella ${PROJECT_BINARY_DIR}/include/shardwright/shardwright.h)
file(CONFIGURE OUTPUT ${umbrella} CONTENT "#pragma once\n\n#include \"launcher/shardwright.h\"\n")
set(version_file ${PROJECT_BINARY_DIR}/ShardwrightConfigVersion.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
configure_file(cmake/install_headers.cmake.in install_headers.cmake @ONLY)

install(TARGETS shardwright DESTINATION bin COMPONENT runtime)
install(TARGETS shardwright_shared EXPORT ShardwrightConfig DESTINATION lib COMPONENT runtime)
install(EXPORT ShardwrightConfig NAMESPACE Shardwright:: DESTINATION lib/cmake/Shardwright
  COMPONENT development)
install(FILES ${version_file} DESTINATION lib/cmake/Shardwright COMPONENT development)
install(FILES ${umbrella} DESTINATION include/shardwright COMPONENT development)
install(SCRIPT ${PROJECT_BINARY_DIR}/install_headers.cmake COMPONENT development)
