add_executable(mlp mlp.cc)
target_link_libraries(mlp PRIVATE Shardwright::shardwright)
# Its workers run the command.
add_dependencies(mlp shardwright)
add_test(NAME examples.mlp COMMAND mlp)
set_tests_properties(examples.mlp PROPERTIES
  ENVIRONMENT SHARDWRIGHT_CACHE=${PROJECT_BINARY_DIR}/kernel-cache)

# Only so that they are linted: tests/package builds them outside the tree.
add_library(plugin_examples OBJECT EXCLUDE_FROM_ALL plugin/acme.cc plugin/acme_math.cc)
target_link_libraries(plugin_examples PRIVATE Shardwright::shardwright)
