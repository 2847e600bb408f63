# What `cmake --install` and CPack deliver. Every file finds the others from its own place, so a prefix can be moved.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/qdist)
file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(qdist.pc.in qdist.pc @ONLY)
write_basic_package_version_file(qdist-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS qdist_shared EXPORT qdist COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS qdist_static COMPONENT library)
install(FILES ../src/include/qdist.h TYPE INCLUDE COMPONENT library)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/qdist.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT library)
install(EXPORT qdist NAMESPACE qdist:: FILE qdist-config.cmake DESTINATION ${package_folder} COMPONENT library)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/qdist-config-version.cmake DESTINATION ${package_folder} COMPONENT library)

if(QDIST_READER_ONLY)
  set(CPACK_PACKAGE_NAME libqdist)
  set(CPACK_DEBIAN_PACKAGE_CONFLICTS qdist)
else()
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
  set(data_folder ${CMAKE_INSTALL_DATADIR}/qdist)
  install(TARGETS qdist)
  install(FILES completion.bash RENAME qdist DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
  install(PROGRAMS ../scripts/slurm/job.sh ../scripts/slurm/array.sh DESTINATION ${data_folder}/slurm)
  install(FILES ../scripts/marian/Makefile ../scripts/marian/table.py DESTINATION ${data_folder}/marian)
  install(FILES ../README.md TYPE DOC)
  install(DIRECTORY ../docs TYPE DOC)

  # These stay out of bin/, where they would hide Marian's own tools.
  file(RELATIVE_PATH program ${CMAKE_INSTALL_FULL_DATADIR}/qdist/marian ${CMAKE_INSTALL_FULL_BINDIR}/qdist)
  foreach(link ${QDIST_LINK_NAMES})
    file(CREATE_LINK ${program} ${CMAKE_CURRENT_BINARY_DIR}/${link} SYMBOLIC)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${link} DESTINATION ${data_folder}/marian)
  endforeach()

  if(NOT CMAKE_CROSSCOMPILING)
    add_custom_command(OUTPUT qdist.1 DEPENDS qdist qdist.1.in man_page.cmake VERBATIM
      COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:qdist> -DVERSION=${PROJECT_VERSION}
              -P ${CMAKE_CURRENT_SOURCE_DIR}/man_page.cmake)
    add_custom_target(man_page ALL DEPENDS qdist.1)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/qdist.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  endif()

  # No library names the launcher.
  set(CPACK_DEBIAN_PACKAGE_DEPENDS mpich)
  if(QDIST_HAS_OPEN_MPI)
    set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
  endif()
  set(CPACK_DEBIAN_PACKAGE_PROVIDES libqdist)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS bash-completion)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The qdist project")
set(CPACK_PACKAGE_DESCRIPTION "It moves weights between the formats of training and inference, in small fixed memory.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
include(CPack)
