file(GLOB target_sources CONFIGURE_DEPENDS fuzz_*.c)
add_library(fuzz_targets STATIC targets.c bundle.c ${target_sources})

target_link_libraries(fuzz_targets
  PUBLIC qd_mpi qd_reader qd_catalog qd_containers_archive qd_containers_pickle qd_containers_zip
         qd_formats_nemo qd_inflate)

# An object library, so that every build checks this file.
add_library(fuzzer_entry OBJECT fuzzer.c)
target_link_libraries(fuzzer_entry PUBLIC fuzz_targets)
if(QDIST_FUZZ)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzzer_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

add_executable(fuzz_replay replay.c)
target_link_libraries(fuzz_replay PRIVATE fuzz_targets)
if(QDIST_TESTS)
  add_dependencies(unit_tests fuzz_replay)
  function(qdist_replay name target glob)
    file(GLOB inputs CONFIGURE_DEPENDS ${glob})
    add_test(NAME unit.fuzz.${name} COMMAND fuzz_replay ${target} ${inputs})
    set_tests_properties(unit.fuzz.${name} PROPERTIES LABELS unit TIMEOUT 120)
  endfunction()

  qdist_replay(released archive ${PROJECT_SOURCE_DIR}/tests/data/*.qd)
  qdist_replay(released.reader reader ${PROJECT_SOURCE_DIR}/tests/data/*.qd)
  file(GLOB folders CONFIGURE_DEPENDS found/*)
  foreach(folder ${folders})
    get_filename_component(target ${folder} NAME)
    qdist_replay(${target} ${target} ${folder}/*)
  endforeach()
endif()
