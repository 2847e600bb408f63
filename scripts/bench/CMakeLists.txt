add_executable(floor floor.c)
target_link_libraries(floor PRIVATE qd_mpi)

add_executable(peak_memory peak_memory.c)

add_library(slow_calls MODULE slow_calls.c)
# It is preloaded into programs that have no sanitizer's runtime.
target_compile_options(slow_calls PRIVATE -fno-sanitize=all)
target_link_options(slow_calls PRIVATE -fno-sanitize=all)
target_link_libraries(slow_calls PRIVATE ${CMAKE_DL_LIBS})

add_executable(lookup lookup.c)
target_link_libraries(lookup PRIVATE qdist_shared)
