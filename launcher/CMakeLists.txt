find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

shardwright_library(launcher SOURCES *.cc USES shardwright_runtime shardwright_rpc)
set_source_files_properties(wire.cc PROPERTIES
  COMPILE_DEFINITIONS SHARDWRIGHT_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)

file(GLOB command_sources CONFIGURE_DEPENDS command/*.cc)
add_executable(shardwright ${command_sources})
target_link_libraries(shardwright PRIVATE
  shardwright_launcher shardwright_models CLI11::CLI11 nlohmann_json::nlohmann_json)
target_precompile_headers(shardwright PRIVATE ${standard_headers})
