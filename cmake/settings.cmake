# How all C code is compiled, for any architecture.
option(QDIST_WERROR "Treat compiler warnings as errors" OFF)
option(QDIST_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(QDIST_FUZZ "Build the fuzzer, and everything with its instrumentation and the sanitizers; needs clang" OFF)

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
if(QDIST_FUZZ)
  set(QDIST_SANITIZE ON)
endif()
if(QDIST_SANITIZE)
  add_compile_definitions(QD_SANITIZED)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(QDIST_FUZZ)
  # tests/fuzz/fuzzer.c decides which reports about pointer arithmetic end the run.
  add_compile_options(-fsanitize=fuzzer-no-link -fsanitize-recover=pointer-overflow)
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# A layer sees its own headers and those of the layers that it links, so a wrong include does not compile.
function(qdist_layer name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()
