# shardwright_proto has the stored formats, and shardwright_rpc the workers' service.
find_package(Protobuf REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

# proto_library(NAME [SERVICE] FILES files... USES libraries...) makes shardwright_NAME.
function(proto_library name)
  cmake_parse_arguments(ARG "SERVICE" "" "FILES;USES" ${ARGN})
  set(suffixes .pb.h .pb.cc)
  set(options -I${PROJECT_SOURCE_DIR} --cpp_out=${PROJECT_BINARY_DIR})
  if(ARG_SERVICE)
    list(APPEND suffixes .grpc.pb.h .grpc.pb.cc)
    list(APPEND options
      --grpc_out=${PROJECT_BINARY_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  endif()
  foreach(file ${ARG_FILES})
    get_filename_component(stem ${file} NAME_WE)
    list(TRANSFORM suffixes PREPEND ${CMAKE_CURRENT_BINARY_DIR}/${stem} OUTPUT_VARIABLE outputs)
    add_custom_command(OUTPUT ${outputs} DEPENDS ${file} VERBATIM
      COMMAND protobuf::protoc ${options} ${file})
    list(APPEND sources ${outputs})
  endforeach()
  add_library(shardwright_${name} STATIC ${sources})
  target_link_libraries(shardwright_${name} PUBLIC ${ARG_USES})
  # Generated code is slow to optimise, and no step runs it.
  target_compile_options(shardwright_${name} PRIVATE -O0 -w)
endfunction()

set(service ${CMAKE_CURRENT_SOURCE_DIR}/worker.proto)
file(GLOB formats CONFIGURE_DEPENDS *.proto)
list(REMOVE_ITEM formats ${service})

proto_library(proto FILES ${formats} USES protobuf::libprotobuf)
proto_library(rpc SERVICE FILES ${service} USES shardwright_proto PkgConfig::GRPC)
