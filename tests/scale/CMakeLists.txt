add_library(storage_mock MODULE storage_mock.c)
# It is loaded ahead of a sanitizer's runtime, so it cannot depend on one.
target_compile_options(storage_mock PRIVATE -fno-sanitize=all)
target_link_options(storage_mock PRIVATE -fno-sanitize=all)

get_target_property(program_sources qdist SOURCES)
add_executable(qdist_probe probe.c probe_mpi.c ${program_sources})
get_target_property(program_libraries qdist LINK_LIBRARIES)
target_link_libraries(qdist_probe PRIVATE ${program_libraries})
foreach(function qd_job_stream qd_dispatch qd_pause qd_worker_run qd_pass_mark qd_journal_set_layout
                 qd_access_sync statfs64 fallocate64)
  target_link_options(qdist_probe PRIVATE LINKER:--wrap=${function})
endforeach()
