pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c>=0.15)
pkg_check_modules(LIBARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(LIBDEFLATE REQUIRED IMPORTED_TARGET libdeflate)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET zlib)

# Files, containers and the archive's index: everything that needs neither MPI nor HDF5.
file(GLOB base_sources CONFIGURE_DEPENDS base/*.c archive/archive_index.c archive/manifest_*.c)
add_library(qd_io_base STATIC ${base_sources})
target_include_directories(qd_io_base PUBLIC base archive)
target_link_libraries(qd_io_base
  PUBLIC qd_schemes PkgConfig::JSON_C PkgConfig::LIBDEFLATE PkgConfig::ZLIB PRIVATE PkgConfig::LIBARCHIVE)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources ${base_sources})
qdist_layer(qd_io ${sources})
target_include_directories(qd_io PRIVATE distributed hdf5 nemo numpy safetensors torch)
target_include_directories(qd_io SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
target_link_libraries(qd_io PUBLIC qd_io_base MPI::MPI_C PRIVATE ${HDF5_C_LIBRARIES} PkgConfig::YAML)
