find_package(nlohmann_json REQUIRED)

shardwright_test(launcher SOURCES *.cc USES shardwright_launcher nlohmann_json::nlohmann_json)
add_dependencies(launcher_test shardwright)
shardwright_on_fake_gpus(launcher_test 1 HostWithAGpu.*)
