# The build folder's python/shardwright is laid out as the wheel is: the Python sources, the
# extension, its stubs, bin/ and lib/. The sources are links, so an edit needs no build.

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/shardwright)
file(MAKE_DIRECTORY ${package})
file(GLOB old_entries ${package}/*)
foreach(entry ${old_entries})
  if(IS_SYMLINK ${entry} AND NOT EXISTS ${entry})
    file(REMOVE ${entry})
  endif()
endforeach()
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardwright
  shardwright/*.py shardwright/py.typed)
list(TRANSFORM modules REPLACE "/.*" "" OUTPUT_VARIABLE entries)
list(TRANSFORM entries PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/shardwright/)
foreach(entry ${entries} ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  get_filename_component(name ${entry} NAME)
  if(NOT IS_SYMLINK ${package}/${name})
    file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
  endif()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(shardwright_extension NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(shardwright_extension PRIVATE shardwright_shared fmt::fmt)
target_compile_definitions(shardwright_extension PRIVATE SHARDWRIGHT_VERSION="${PROJECT_VERSION}")
shardwright_compile_together(shardwright_extension "")
set_target_properties(shardwright_extension PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)

list(TRANSFORM modules PREPEND shardwright/)
add_custom_command(OUTPUT stubs.stamp VERBATIM
  DEPENDS make_stubs.py ${modules} shardwright_extension shardwright_shared
  COMMAND ${CMAKE_COMMAND} -E env --modify PYTHONPATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}
    ${Python_EXECUTABLE} -P ${CMAKE_CURRENT_SOURCE_DIR}/make_stubs.py ${package}
  COMMAND ${CMAKE_COMMAND} -E touch stubs.stamp)
add_custom_target(shardwright_python ALL DEPENDS stubs.stamp)
add_dependencies(shardwright_python shardwright)

# The wheel's prefix is the package's folder.
install(TARGETS shardwright_extension DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package}/_core.pyi ${package}/_methods.pyi ${package}/ops.pyi
  DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
