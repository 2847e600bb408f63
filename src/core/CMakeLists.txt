qdist_layer(qd_core dtype.c grid.c status.c)
target_link_libraries(qd_core PUBLIC m)
