# qdist_folder(FOLDER [PUBLIC ...] [PRIVATE ...]) makes the folder a library, such as qd_formats_torch. It sees
# the headers of the folders and targets that it names, and of their PUBLIC ones, which are those that their
# own headers include. A folder can only name those above it in this file, so there are no circles.
function(qdist_folder folder)
  string(REPLACE / _ target qd_${folder})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${folder})
  foreach(word ${ARGN})
    if(IS_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/${word})
      if(NOT word IN_LIST folders)
        message(FATAL_ERROR "io/${folder} uses io/${word}, which must come before it in io/CMakeLists.txt")
      endif()
      string(REPLACE / _ word qd_${word})
    endif()
    list(APPEND uses ${word})
  endforeach()
  target_link_libraries(${target} ${uses})
  set(folders ${folders} ${folder} PARENT_SCOPE)
endfunction()
set(folders "")

pkg_check_modules(LIBARCHIVE REQUIRED IMPORTED_TARGET GLOBAL libarchive)
pkg_check_modules(LIBDEFLATE REQUIRED IMPORTED_TARGET GLOBAL libdeflate)
pkg_check_modules(ZLIB REQUIRED IMPORTED_TARGET GLOBAL zlib)

# What libqdist needs.
qdist_folder(base               PUBLIC qd_core PkgConfig::LIBDEFLATE PkgConfig::ZLIB PRIVATE qd_json qd_kernels)
qdist_folder(containers/tar     PUBLIC base PRIVATE PkgConfig::LIBARCHIVE)
qdist_folder(containers/archive PUBLIC containers/tar PRIVATE qd_json qd_schemes)
if(QDIST_READER_ONLY)
  return()
endif()

pkg_check_modules(ISAL REQUIRED IMPORTED_TARGET libisal)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

# What reads the deflate stores of io/base.
qdist_folder(inflate PUBLIC base PRIVATE qd_kernels PkgConfig::ISAL)

# Containers: what is in a file, with no regard to checkpoints.
qdist_folder(containers/hdf5          PUBLIC base qd_schemes qd_hdf5_library)
qdist_folder(containers/pickle        PUBLIC base)
qdist_folder(containers/sentencepiece PUBLIC base)
qdist_folder(containers/yaml          PUBLIC base PRIVATE qd_json PkgConfig::YAML)
qdist_folder(containers/zip           PUBLIC base PRIVATE inflate)

# The bytes of arrays, wherever they lie; and an output's staging and commit.
qdist_folder(store  PUBLIC base qd_expr MPI::MPI_C PRIVATE containers/hdf5 Threads::Threads)
qdist_folder(output PUBLIC base PRIVATE qd_kernels)

# Formats: how files hold tensors.
qdist_folder(formats/common      PUBLIC output containers/tar qd_json qd_plan)
qdist_folder(formats/gguf        PUBLIC formats/common)
qdist_folder(formats/hdf5        PUBLIC formats/common PRIVATE containers/hdf5 containers/zip)
qdist_folder(formats/marian      PUBLIC formats/common)
qdist_folder(formats/numpy       PUBLIC formats/common PRIVATE containers/zip)
qdist_folder(formats/safetensors PUBLIC formats/common)
qdist_folder(formats/synth       PUBLIC base PRIVATE qd_expr)
qdist_folder(formats/torch       PUBLIC formats/common containers/pickle PRIVATE containers/zip)
qdist_folder(formats/archive     PRIVATE formats/hdf5 containers/hdf5 containers/archive)
qdist_folder(formats/distributed PUBLIC formats/common PRIVATE formats/torch)
qdist_folder(formats/fbtt        PUBLIC formats/common PRIVATE formats/torch)
qdist_folder(formats/hf          PUBLIC formats/common PRIVATE formats/safetensors formats/torch)
qdist_folder(formats/meta        PUBLIC formats/common PRIVATE formats/torch store)
qdist_folder(formats/zero        PRIVATE formats/torch formats/hf)
qdist_folder(formats/verl        PRIVATE formats/torch)
qdist_folder(formats/nemo        PUBLIC formats/torch containers/yaml
                                 PRIVATE formats/distributed formats/hf containers/zip inflate)

# Runtimes: what a consumer demands of the tensors.
qdist_folder(runtimes/common       PUBLIC formats/common)
qdist_folder(runtimes/packed       PUBLIC runtimes/common PRIVATE store)
qdist_folder(runtimes/training     PUBLIC runtimes/common PRIVATE store)
qdist_folder(runtimes/peft         PUBLIC runtimes/common PRIVATE formats/hf formats/safetensors formats/torch)
qdist_folder(runtimes/fbtt         PRIVATE runtimes/common formats/fbtt)
qdist_folder(runtimes/tokenizers   PRIVATE formats/gguf containers/sentencepiece)
qdist_folder(runtimes/llama_cpp    PUBLIC runtimes/common qd_forward PRIVATE formats/gguf runtimes/tokenizers store)
qdist_folder(runtimes/meta         PRIVATE runtimes/training runtimes/tokenizers formats/meta)
qdist_folder(runtimes/transformers PUBLIC runtimes/common PRIVATE formats/hf formats/nemo)
qdist_folder(runtimes/compressed_tensors
  PRIVATE runtimes/packed runtimes/transformers formats/hf formats/safetensors store)
qdist_folder(runtimes/megatron
  PUBLIC runtimes/common containers/pickle
  PRIVATE runtimes/training runtimes/tokenizers formats/nemo formats/distributed formats/torch formats/safetensors
          containers/yaml containers/sentencepiece store)
qdist_folder(runtimes/marian
  PUBLIC base PRIVATE runtimes/common formats/marian containers/sentencepiece containers/yaml store PkgConfig::YAML)

# Text as a model's token ids.
qdist_folder(text
  PUBLIC base
  PRIVATE runtimes/tokenizers formats/gguf formats/numpy containers/sentencepiece PkgConfig::PCRE2 PkgConfig::UTF8PROC)

# The tables of all formats and runtimes, and what chooses among them.
set(listed ${folders})
list(FILTER listed INCLUDE REGEX "^(formats|runtimes)/")
qdist_folder(catalog PUBLIC runtimes/common runtimes/packed text PRIVATE ${listed} store)
