file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(qd_reader STATIC ${sources})
target_include_directories(qd_reader PUBLIC ../include)
target_link_libraries(qd_reader PRIVATE qd_containers_archive qd_json qd_schemes)
target_compile_definitions(qd_reader PRIVATE QDIST_VERSION="${PROJECT_VERSION}")
target_compile_options(qd_reader PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)

# libqdist.so takes from the layers below what the reader needs. libqdist.a holds them all.
add_library(qdist_shared SHARED $<TARGET_OBJECTS:qd_reader>)
target_link_libraries(qdist_shared PRIVATE qd_containers_archive)
target_link_options(qdist_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:--as-needed $<$<NOT:$<BOOL:${QDIST_SANITIZE}>>:LINKER:--no-undefined>)
# SOVERSION stays while qdist.h only grows.
set_target_properties(qdist_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1 EXPORT_NAME qdist
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(qdist_static STATIC)
foreach(layer qd_reader qd_containers_archive qd_containers_tar qd_base qd_json qd_schemes qd_tt qd_kernels qd_core)
  target_sources(qdist_static PRIVATE $<TARGET_OBJECTS:${layer}>)
endforeach()
target_link_libraries(qdist_static PRIVATE
  PkgConfig::JSON_C PkgConfig::LIBARCHIVE PkgConfig::LIBDEFLATE PkgConfig::ZLIB Threads::Threads m)

foreach(library qdist_shared qdist_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src/include>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME qdist LINKER_LANGUAGE C
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
