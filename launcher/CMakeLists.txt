find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

shardwright_library(launcher SOURCES job/*.cc os/*.cc rpc/*.cc run/*.cc start/*.cc worker/*.cc
  USES shardwright_runtime shardwright_models shardwright_rpc nlohmann_json::nlohmann_json)
target_link_libraries(shardwright_launcher PRIVATE
  PkgConfig::HTTPLIB PkgConfig::PMIX PkgConfig::PROMETHEUS OpenSSL::SSL)
set_source_files_properties(rpc/wire.cc PROPERTIES
  COMPILE_DEFINITIONS SHARDWRIGHT_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)

file(GLOB command_sources CONFIGURE_DEPENDS cli/*.cc)
add_executable(shardwright ${command_sources})
# The shared library comes first, so that the command and its plug-ins have one registry.
target_link_libraries(shardwright PRIVATE
  shardwright_shared shardwright_launcher shardwright_models CLI11::CLI11 PkgConfig::TOML)
shardwright_compile_together(shardwright shardwright_pch)
# The command only reads flags and prints, so it is compiled for a quick build.
target_compile_options(shardwright PRIVATE $<$<CONFIG:Release>:-Og>)
