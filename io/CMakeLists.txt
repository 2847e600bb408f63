pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET json-c>=0.15)
pkg_check_modules(LIBARCHIVE REQUIRED IMPORTED_TARGET libarchive)

# Files, containers and the archive's index: everything that needs neither MPI nor HDF5.
add_library(qd_io_base STATIC
  base/file.c base/json_text.c base/tar_read.c base/tar_write.c
  archive/archive_index.c archive/manifest_read.c archive/manifest_write.c)
target_include_directories(qd_io_base PUBLIC base archive)
target_link_libraries(qd_io_base PUBLIC qd_schemes PkgConfig::JSON_C PRIVATE PkgConfig::LIBARCHIVE)

qdist_layer(qd_io
  access.c formats.c output.c output_folder.c side_files.c synth.c
  archive/archive_format.c
  hdf5/h5.c hdf5/h5_format.c hdf5/h5_layout.c hdf5/h5_shared.c hdf5/h5_skeleton.c hdf5/h5_source.c hdf5/h5_types.c
  safetensors/hf_folder.c safetensors/hf_format.c safetensors/safetensors_format.c safetensors/safetensors_read.c
  safetensors/safetensors_write.c)
target_include_directories(qd_io PRIVATE hdf5 safetensors)
target_include_directories(qd_io SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
target_link_libraries(qd_io PUBLIC qd_io_base MPI::MPI_C PRIVATE ${HDF5_C_LIBRARIES})
