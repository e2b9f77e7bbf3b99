shardwright_pytest(cluster)

# It stays out of lib/, which the bundle takes.
add_library(test_faults MODULE faults.cc)
target_link_libraries(test_faults PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(test_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
