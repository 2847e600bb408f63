pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)
# conda-forge's LAPACKE has no pkg-config file, and some builds of OpenBLAS hold it themselves.
find_path(LAPACKE_INCLUDE_DIR lapacke.h HINTS ${OPENBLAS_INCLUDE_DIRS} REQUIRED)
find_library(LAPACKE_LIBRARY NAMES lapacke openblas REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c)
qdist_layer(qd_fit ${sources})
target_link_libraries(qd_fit PUBLIC qd_schemes PRIVATE PkgConfig::OPENBLAS ${LAPACKE_LIBRARY})
target_include_directories(qd_fit SYSTEM PRIVATE ${LAPACKE_INCLUDE_DIR})
target_compile_options(qd_fit PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
