pkg_check_modules(CUNIT REQUIRED IMPORTED_TARGET cunit)

add_library(unit_harness STATIC harness.c runner.c samples.c)
target_link_libraries(unit_harness PUBLIC qd_schemes PkgConfig::CUNIT)
add_custom_target(unit_tests)

# Runs the program test_TOPIC as the test unit.NAME, with any further arguments as its environment.
function(qdist_unit_run name topic)
  add_test(NAME unit.${name} COMMAND test_${topic})
  set_tests_properties(unit.${name} PROPERTIES LABELS unit SKIP_RETURN_CODE 77 ENVIRONMENT "${ARGN}")
endfunction()

function(qdist_unit_program topic)
  add_executable(test_${topic} test_${topic}.c)
  target_link_libraries(test_${topic} PRIVATE unit_harness ${ARGN})
  add_dependencies(unit_tests test_${topic})
endfunction()

# Builds and runs test_TOPIC.c. Further arguments are the layers that it needs above qd_schemes.
function(qdist_unit_test topic)
  qdist_unit_program(${topic} ${ARGN})
  qdist_unit_run(${topic} ${topic})
endfunction()

qdist_unit_test(cache qd_reader)
target_include_directories(test_cache PRIVATE ${PROJECT_SOURCE_DIR}/src/reader)
qdist_unit_test(reader qdist_static)
target_compile_definitions(test_reader PRIVATE DATA_FOLDER="${PROJECT_SOURCE_DIR}/tests/data")

qdist_unit_test(codebook)
qdist_unit_test(error)
qdist_unit_test(families qd_family qd_reader)
target_include_directories(test_families PRIVATE ${PROJECT_SOURCE_DIR}/src/reader)
qdist_unit_test(gather qd_store)
qdist_unit_test(guess qd_family)
qdist_unit_test(model)
qdist_unit_test(options)
qdist_unit_test(pickle qd_containers_pickle)
qdist_unit_test(route qd_plan)
qdist_unit_test(plain)
qdist_unit_test(same_bytes)
qdist_unit_test(scaled)
qdist_unit_test(schemes)
qdist_unit_test(tt_rows)
foreach(topic plain same_bytes scaled schemes tt_rows)
  qdist_unit_run(${topic}.scalar ${topic} QDIST_ISA=scalar)
endforeach()

qdist_unit_test(isa)
foreach(level scalar neon avx2 avx512 sse9)
  qdist_unit_run(isa.${level} isa QDIST_ISA=${level})
endforeach()

qdist_unit_program(kernels)
foreach(level neon avx2 avx512 avx512_emulated)
  qdist_unit_run(kernels.${level} kernels TESTED_LEVEL=${level})
endforeach()

include(CheckIncludeFile)
check_include_file(simde/simde-common.h HAS_SIMDE)
get_target_property(kernel_definitions qd_kernels COMPILE_DEFINITIONS)
if(HAS_SIMDE AND "QD_X86_LEVELS" IN_LIST kernel_definitions)
  target_sources(test_kernels PRIVATE emulated_avx512.c)
  target_include_directories(test_kernels SYSTEM PRIVATE ${XXHASH_INCLUDE_DIRS})
  target_compile_definitions(test_kernels PRIVATE HAS_EMULATED_AVX512)
  # Instrumenting every emulated lane takes minutes to compile; guard bytes check this level's bounds.
  set_source_files_properties(emulated_avx512.c PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mf16c;-mfma;-Wno-psabi;-g0;-fno-sanitize=all")
endif()
