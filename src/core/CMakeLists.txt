file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_core ${sources})
target_link_libraries(qd_core PUBLIC m)
