add_executable(qdist
  arguments.c command_convert.c command_inspect.c command_lookup.c command_restore.c command_synth.c
  command_verify.c conversion.c help.c main.c print.c progress.c report_json.c report_text.c)
target_link_libraries(qdist PRIVATE qd_mpi qd_reader)
target_compile_definitions(qdist PRIVATE QDIST_VERSION="${PROJECT_VERSION}")
set_target_properties(qdist PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
