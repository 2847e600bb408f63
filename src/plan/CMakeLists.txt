qdist_layer(qd_plan comparison.c plan.c recipe.c roles.c route.c)
target_link_libraries(qd_plan PUBLIC qd_schemes)
