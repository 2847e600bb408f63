file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_mpi ${sources})
target_link_libraries(qd_mpi PUBLIC qd_runtimes_common qd_store qd_plan qd_forward MPI::MPI_C PRIVATE Threads::Threads)
target_compile_definitions(qd_mpi PUBLIC QDIST_VERSION="${PROJECT_VERSION}")
