# A project of its own, built as a user's would be:
#   cmake -S tests/cpp -B build/cpp -DCMAKE_PREFIX_PATH=<where the library is installed>
cmake_minimum_required(VERSION 3.24)
project(test_c_api LANGUAGES C CXX)

find_package(transformer_engine_rocm 0.1 REQUIRED)

add_executable(test_c_api
  device.cpp
  harness.cpp
  reference.cpp
  scenario.cpp
  test_accuracy.cpp
  test_bad_problems.c
  test_protocol.cpp
  test_selection.cpp)
set_target_properties(test_c_api PROPERTIES C_STANDARD 99 CXX_STANDARD 20 CXX_SCAN_FOR_MODULES OFF)
target_compile_options(test_c_api PRIVATE
  -Wall -Wextra -Wno-missing-field-initializers $<$<COMPILE_LANGUAGE:C>:-pedantic-errors>)
target_link_libraries(test_c_api PRIVATE
  transformer_engine_rocm::transformer_engine_rocm ${CMAKE_DL_LIBS})
# Nearly all of the run time is the reference's.
set_source_files_properties(device.cpp reference.cpp scenario.cpp PROPERTIES COMPILE_OPTIONS -O1)
