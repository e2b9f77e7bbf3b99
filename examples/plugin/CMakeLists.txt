# Two plug-ins, built outside the tree: cmake -B build -DCMAKE_PREFIX_PATH=<where Shardwright is>
cmake_minimum_required(VERSION 3.25)
project(Acme LANGUAGES CXX)
find_package(Shardwright REQUIRED)

foreach(name acme_math acme)
  add_library(${name} MODULE ${name}.cc)
  target_link_libraries(${name} PRIVATE Shardwright::shardwright)
endforeach()
