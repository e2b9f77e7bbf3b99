# Stands for the project when a test builds a wheel: it installs the build folder BUILT, by the
# project's own rules, and compiles nothing.
cmake_minimum_required(VERSION 3.25)
project(Prebuilt LANGUAGES NONE)
install(SCRIPT ${BUILT}/cmake_install.cmake ALL_COMPONENTS)
