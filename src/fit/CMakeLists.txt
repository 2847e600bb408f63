pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
pkg_check_modules(LAPACKE REQUIRED IMPORTED_TARGET lapacke)

file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_fit ${sources})
target_link_libraries(qd_fit PUBLIC qd_schemes PRIVATE PkgConfig::OPENBLAS PkgConfig::LAPACKE)
target_compile_options(qd_fit PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
