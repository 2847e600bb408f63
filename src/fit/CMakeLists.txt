file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_fit ${sources})
target_link_libraries(qd_fit PUBLIC qd_schemes qd_blas)
target_compile_options(qd_fit PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
