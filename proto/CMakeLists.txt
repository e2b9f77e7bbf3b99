# shardwright_proto has the stored formats, and shardwright_rpc what the launcher says to others.

# generate(LIST ROOT [SERVICE] FILES files...) compiles files under ROOT, and appends their sources.
function(generate list root)
  cmake_parse_arguments(ARG "SERVICE" "" "FILES" ${ARGN})
  set(suffixes .pb.h .pb.cc)
  set(options -I${root} --cpp_out=${PROJECT_BINARY_DIR})
  if(ARG_SERVICE)
    list(APPEND suffixes .grpc.pb.h .grpc.pb.cc)
    list(APPEND options
      --grpc_out=${PROJECT_BINARY_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
  endif()
  foreach(file ${ARG_FILES})
    list(TRANSFORM suffixes PREPEND ${PROJECT_BINARY_DIR}/${file} OUTPUT_VARIABLE outputs)
    add_custom_command(OUTPUT ${outputs} DEPENDS ${root}/${file}.proto VERBATIM
      COMMAND protobuf::protoc ${options} ${root}/${file}.proto)
    list(APPEND ${list} ${outputs})
  endforeach()
  set(${list} ${${list}} PARENT_SCOPE)
endfunction()

generate(proto_sources ${PROJECT_SOURCE_DIR} FILES proto/checkpoint proto/choices proto/graph proto/plan
  proto/terms proto/types)
generate(proto_sources ${ONNX_PROTO_DIR} FILES onnx/onnx)
generate(rpc_sources ${PROJECT_SOURCE_DIR} FILES proto/perfetto proto/tensorboard)
generate(rpc_sources ${PROJECT_SOURCE_DIR} SERVICE FILES proto/monitor proto/worker)
generate(rpc_sources ${GRPC_PROTO_DIR} SERVICE
  FILES grpc/health/v1/health grpc/reflection/v1alpha/reflection)

foreach(name proto rpc)
  add_library(shardwright_${name} STATIC ${${name}_sources})
  # Generated code is slow to optimise, and no step runs it.
  target_compile_options(shardwright_${name} PRIVATE -O0 -w)
endforeach()
target_link_libraries(shardwright_proto PUBLIC protobuf::libprotobuf)
target_link_libraries(shardwright_rpc PUBLIC shardwright_proto PkgConfig::GRPC)
