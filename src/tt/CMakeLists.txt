file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_tt ${sources})
target_link_libraries(qd_tt PUBLIC qd_kernels)
target_compile_options(qd_tt PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
