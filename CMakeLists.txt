cmake_minimum_required(VERSION 3.18)
project(qdist VERSION 0.1.0 LANGUAGES C)

option(QDIST_WERROR "Treat compiler warnings as errors" OFF)
option(QDIST_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(QDIST_TESTS "Build the tests and the benchmark's programs" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
# Contraction would let the compiler choose where to fuse, and with that the output's bytes.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -Wno-missing-field-initializers)
if(QDIST_WERROR)
  add_compile_options(-Werror)
endif()
if(QDIST_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(MPI 3 REQUIRED COMPONENTS C)
set(HDF5_PREFER_PARALLEL ON)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
if(NOT HDF5_IS_PARALLEL)
  message(FATAL_ERROR "This HDF5 was built without MPI. Install libhdf5-openmpi-dev, or load a parallel HDF5 "
                      "module, and configure again in an empty build folder.")
endif()

# A layer sees its own headers and those of the layers that it links, so a wrong include does not compile.
function(qdist_layer name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

add_subdirectory(src/core)
add_subdirectory(src/kernels)
add_subdirectory(src/schemes)
add_subdirectory(src/plan)
add_subdirectory(io)
add_subdirectory(mpi)
add_subdirectory(src/cli)

if(QDIST_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(scripts/bench)
endif()
