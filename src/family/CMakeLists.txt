file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_family ${sources})
target_link_libraries(qd_family PUBLIC qd_expr qd_json)
