if(SKBUILD)
  # A wheel holds no links, so the versioned library goes in under its plain name.
  install(PROGRAMS $<TARGET_FILE:qdist_shared> DESTINATION qdist RENAME libqdist.so COMPONENT python)
  return()
endif()

# The same package as links, for PYTHONPATH=build/python.
set(site ${PROJECT_BINARY_DIR}/python)
add_custom_target(python_package ALL
  COMMAND ${CMAKE_COMMAND} -E make_directory ${site}
  COMMAND cp -Rsf ${CMAKE_CURRENT_SOURCE_DIR}/qdist ${site}
  COMMAND ln -sf $<TARGET_FILE:qdist_shared> ${site}/qdist/libqdist.so
  VERBATIM)
add_dependencies(python_package qdist_shared)
