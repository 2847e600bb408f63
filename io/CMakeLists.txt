pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/io/((base|containers/(tar|zip))/[^/]*|store/gather.c|formats/archive/(archive_index.c|manifest_[^/]*))$")
qdist_layer(qd_io ${sources})
# A new format's folder needs no line here.
foreach(source ${sources})
  get_filename_component(folder ${source} DIRECTORY)
  list(APPEND folders ${folder})
endforeach()
list(REMOVE_DUPLICATES folders)
target_include_directories(qd_io PUBLIC ${folders})
target_include_directories(qd_io SYSTEM PRIVATE ${HDF5_C_INCLUDE_DIRS})
target_link_libraries(qd_io PUBLIC qd_io_base qd_plan MPI::MPI_C PRIVATE ${HDF5_C_LIBRARIES} PkgConfig::YAML)
