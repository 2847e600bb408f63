file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_expr ${sources})
target_link_libraries(qd_expr PUBLIC qd_schemes)
target_compile_options(qd_expr PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
