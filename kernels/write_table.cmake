# Writes OUTPUT, which defines `const std::vector<TYPE>& FUNCTION()` as HEADER declares it. The table
# holds the result of each function in SOURCES that is defined as `TYPE some_name() {`.
cmake_minimum_required(VERSION 3.25)

set(declarations "")
set(entries "")
foreach(source ${SOURCES})
  file(READ ${source} text)
  string(REGEX MATCHALL "\n${TYPE} [a-z0-9_]+\\(\\) {" definitions "${text}")
  foreach(definition ${definitions})
    string(REGEX MATCH "[a-z0-9_]+\\(\\)" call "${definition}")
    string(APPEND declarations "${TYPE} ${call};\n")
    string(APPEND entries "      ${call},\n")
  endforeach()
endforeach()

file(CONFIGURE OUTPUT ${OUTPUT} @ONLY CONTENT [[
// Written by kernels/write_table.cmake.
#include "@HEADER@"

namespace shardwright::internal {

@declarations@
const std::vector<@TYPE@>& @FUNCTION@() {
  static const std::vector<@TYPE@> kTable = {
@entries@  };
  return kTable;
}

}  // namespace shardwright::internal
]])
