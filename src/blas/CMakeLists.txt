pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET GLOBAL openblas)
# conda-forge's LAPACKE has no pkg-config file, and some builds of OpenBLAS hold it themselves.
find_path(LAPACKE_INCLUDE_DIR lapacke.h HINTS ${OPENBLAS_INCLUDE_DIRS} REQUIRED)
find_library(LAPACKE_LIBRARY NAMES lapacke openblas REQUIRED)

qdist_layer(qd_blas blas.c)
target_link_libraries(qd_blas PUBLIC PkgConfig::OPENBLAS ${LAPACKE_LIBRARY} PRIVATE qd_kernels)
target_include_directories(qd_blas SYSTEM PUBLIC ${LAPACKE_INCLUDE_DIR})
