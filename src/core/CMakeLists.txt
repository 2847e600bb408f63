qdist_layer(qd_core arena.c boxes.c dtype.c grid.c model.c names.c status.c stop.c text.c)
target_link_libraries(qd_core PUBLIC m)
