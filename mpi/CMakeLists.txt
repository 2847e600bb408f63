qdist_layer(qd_mpi convert.c dispatch.c slice.c stream.c verify.c watchdog.c wire.c world.c)
target_link_libraries(qd_mpi PUBLIC qd_io qd_plan MPI::MPI_C PRIVATE Threads::Threads)
