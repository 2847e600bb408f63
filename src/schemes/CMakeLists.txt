qdist_layer(qd_schemes stored.c
  casts.c error.c fp8.c int4.c int8.c narrow_floats.c none.c options.c plain.c quantizer.c
  scaled_decode.c scaled_encode.c scaled_layout.c scheme.c values.c)
target_link_libraries(qd_schemes PUBLIC qd_kernels)
target_compile_options(qd_schemes PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
