shardwright_library(models SOURCES *.cc hf/*.cc onnx/*.cc USES shardwright_core absl::strings)
# No step runs this code, and -O1 compiles it a quarter sooner.
target_compile_options(shardwright_models PRIVATE $<$<CONFIG:Release>:-O1>)
