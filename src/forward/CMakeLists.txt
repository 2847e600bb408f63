file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_forward ${sources})
target_link_libraries(qd_forward PUBLIC qd_family PRIVATE qd_blas)
target_compile_options(qd_forward PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
# Otherwise a loop that compares floats is not vectorized. No value changes.
set_source_files_properties(vector_math.c PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
