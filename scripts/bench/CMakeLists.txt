add_executable(floor floor.c)
target_link_libraries(floor PRIVATE qd_mpi)

add_executable(peak_memory peak_memory.c)

add_executable(lookup lookup.c)
target_link_libraries(lookup PRIVATE qdist_shared)
