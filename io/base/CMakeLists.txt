pkg_check_modules(LIBARCHIVE REQUIRED IMPORTED_TARGET GLOBAL libarchive)
pkg_check_modules(LIBDEFLATE REQUIRED IMPORTED_TARGET GLOBAL libdeflate)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET GLOBAL zlib)

# Files, containers and the archive's index: everything that needs neither MPI nor HDF5.
file(GLOB sources CONFIGURE_DEPENDS *.c ../containers/tar/*.c ../containers/zip/*.c ../store/gather.c
  ../formats/archive/archive_index.c ../formats/archive/manifest_*.c)
qdist_layer(qd_io_base ${sources})
target_include_directories(qd_io_base PUBLIC ../containers/tar ../containers/zip ../store ../formats/archive)
target_link_libraries(qd_io_base
  PUBLIC qd_expr qd_json PkgConfig::LIBDEFLATE PkgConfig::ZLIB PRIVATE PkgConfig::LIBARCHIVE)
