file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_schemes ${sources})
target_link_libraries(qd_schemes PUBLIC qd_tt)
target_compile_options(qd_schemes PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
