set(script ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
add_test(NAME Includes.FollowTheLayers
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -P ${script})

set(wrong ${CMAKE_CURRENT_BINARY_DIR}/wrong)
file(WRITE ${wrong}/parallel/search/a.cc "#include \"core/graph/ir.h\"\n#include \"kernels/cpu/jit.h\"\n")
add_test(NAME Includes.AWrongOneIsNamed COMMAND ${CMAKE_COMMAND} -DROOT=${wrong} -P ${script})
set_tests_properties(Includes.AWrongOneIsNamed PROPERTIES
  PASS_REGULAR_EXPRESSION "parallel/search/a.cc may not include kernels/cpu/jit.h")

file(WRITE ${wrong}/core/base/b.h "#include \"core/graph/ir.h\"\n")
add_test(NAME Includes.ALaterLayerIsNamed COMMAND ${CMAKE_COMMAND} -DROOT=${wrong} -P ${script})
set_tests_properties(Includes.ALaterLayerIsNamed PROPERTIES
  PASS_REGULAR_EXPRESSION "core/base/b.h may not include core/graph/ir.h, which is in a later layer")
