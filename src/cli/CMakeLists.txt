file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(qdist ${sources})
target_link_libraries(qdist PRIVATE qd_mpi qd_reader)
target_compile_definitions(qdist PRIVATE QDIST_VERSION="${PROJECT_VERSION}")
set_target_properties(qdist PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Under these names the program stands in for Marian's tools.
foreach(link marian-conv extract_stats.py)
  add_custom_command(TARGET qdist POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink qdist ${PROJECT_BINARY_DIR}/${link} VERBATIM)
endforeach()
