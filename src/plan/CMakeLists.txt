qdist_layer(qd_plan comparison.c plan.c recipe.c rename.c roles.c route.c scale_tensors.c tasks.c)
target_link_libraries(qd_plan PUBLIC qd_schemes)
