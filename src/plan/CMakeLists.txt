file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_plan ${sources})
target_link_libraries(qd_plan PUBLIC qd_family qd_fit)
