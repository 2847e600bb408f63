# The layers that hold arithmetic, and their unit tests, for a cross compiler. scripts/test_arm.sh builds this.
cmake_minimum_required(VERSION 3.18)
project(qdist_arm LANGUAGES C)

include(../../cmake/settings.cmake)
foreach(layer core kernels tt schemes)
  add_subdirectory(../../src/${layer} ${layer})
endforeach()

enable_testing()
add_library(unit_harness STATIC ../unit/harness.c ../unit/samples.c runner.c)
target_link_libraries(unit_harness PUBLIC qd_schemes)
foreach(topic error isa kernels plain same_bytes scaled tt_rows)
  add_executable(test_${topic} ../unit/test_${topic}.c)
  target_link_libraries(test_${topic} PRIVATE unit_harness)
  add_test(NAME arm.${topic} COMMAND test_${topic})
  set_tests_properties(arm.${topic} PROPERTIES ENVIRONMENT TESTED_LEVEL=neon)
endforeach()
