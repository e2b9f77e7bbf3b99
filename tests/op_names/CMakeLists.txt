set(script ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
add_test(NAME OpNames.NoPassComparesOne
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${script})

set(wrong ${CMAKE_CURRENT_BINARY_DIR}/wrong)
file(WRITE ${wrong}/parallel/a.cc "if (node.op->name == \"Input\") return;\n")
file(WRITE ${wrong}/parallel/b.cc "const std::string& op = node.op->name;\n")
file(WRITE ${wrong}/parallel/c.cc "return kViews.contains(node.origin.op);\n")
add_test(NAME OpNames.AComparisonIsNamed COMMAND ${CMAKE_COMMAND} -DROOT=${wrong} -P ${script})
set_tests_properties(OpNames.AComparisonIsNamed PROPERTIES
  PASS_REGULAR_EXPRESSION "a.cc compares.*b.cc compares.*c.cc compares")
