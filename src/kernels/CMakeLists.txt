pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8)

qdist_layer(qd_kernels scatter.c checksum.c codebook.c codebook_points.c isa.c level_scalar.c)
target_link_libraries(qd_kernels PUBLIC qd_core Threads::Threads)
target_include_directories(qd_kernels PRIVATE ${XXHASH_INCLUDE_DIRS})
# The templates rely on short loops being unrolled, and the scalar level on long ones being vectorized.
if(NOT QDIST_SANITIZE)
  target_compile_options(qd_kernels PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3>)
endif()

# Only these files may hold wider instructions, so that one binary starts on every x86-64 host.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(qd_kernels PRIVATE level_avx2.c level_avx512.c)
  target_compile_definitions(qd_kernels PUBLIC QD_X86_LEVELS)
  set_source_files_properties(level_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-mfma")
  set_source_files_properties(level_avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mf16c")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(qd_kernels PRIVATE level_neon.c)
  target_compile_definitions(qd_kernels PUBLIC QD_ARM_LEVELS)
endif()
