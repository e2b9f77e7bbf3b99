find_package(nlohmann_json REQUIRED)
shardwright_library(core SOURCES */*.cc */*/*.cc
  USES shardwright_proto absl::inlined_vector nlohmann_json::nlohmann_json ${XXHASH_LIBRARY})

# The CUDA module takes whole object files from this library, and must not get our protobuf messages
# with them, since a process may register those only once. So these sources are compiled apart from
# the rest of their folders: the first three need the messages, and the module needs the others.
set_source_files_properties(expr/terms_proto.cc io/types_proto.cc io/file_value.cc
  ops/attention_spec.cc ops/convolution_sizes.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
