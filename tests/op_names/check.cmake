# Fails if a source under ROOT tells ops apart by name. A pass asks for a trait instead, which
# core/op/traits.h lists, so that a new op can join it and a misspelling does not compile.
cmake_minimum_required(VERSION 3.25)

set(folders core kernels parallel runtime models launcher python)
# Readers of files see ops by name, and so does the ONNX importer.
set(exempt "^(core/graph/graph_proto\\.cc|models/onnx/)")

set(name "(op(->|\\.)(name|family)|op\\([a-z_]*\\)\\.name|origin(->|\\.)op)")
set(owner "[a-zA-Z0-9_.>*()-]*")
set(comparisons
  "${name} *[!=]="
  "[!=]= *${owner}${name}[^a-z_]"
  "${name}\\.(starts_with|ends_with|find|compare)\\("
  "(contains|count|find)\\(([a-zA-Z_]+, )?${owner}${name}[,)]"
  "(string&|string_view|auto&) [a-z_]+ = ${owner}${name}.$"
  "[!=]= *&?(internal::)?builtin_op\\(")

set(count 0)
foreach(folder ${folders})
  file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/${folder}/*.h ${ROOT}/${folder}/*.cc)
  list(FILTER files EXCLUDE REGEX "${exempt}")
  foreach(file ${files})
    math(EXPR count "${count} + 1")
    file(STRINGS ${ROOT}/${file} lines REGEX "${name}|builtin_op")
    foreach(line IN LISTS lines)
      foreach(comparison IN LISTS comparisons)
        if(line MATCHES "${comparison}")
          string(STRIP "${line}" line)
          message(SEND_ERROR " ${file} compares an op's name: ${line}")
          break()
        endif()
      endforeach()
    endforeach()
  endforeach()
endforeach()
if(count EQUAL 0)
  message(FATAL_ERROR "There is no source file under ${ROOT}")
endif()
