shardwright_library(models SOURCES *.cc hf/*.cc onnx/*.cc USES shardwright_core absl::strings)
