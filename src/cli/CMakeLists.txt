# The report's page holds its scripts, and becomes an array, since C limits the length of a string.
set(scripts report_parts.js report_plot.js report_evaluation.js report_conversion.js)
set(joined "")
foreach(script ${scripts})
  file(READ ${script} text)
  string(APPEND joined "${text}\n")
endforeach()
file(READ report.html page)
string(REPLACE "@SCRIPTS@" "${joined}" page "${page}")
string(HEX "${page}" page)
string(REGEX REPLACE ".." "0x\\0," page ${page})
file(CONFIGURE OUTPUT report_page.c CONTENT "const char qd_report_page[] = {${page}0};\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS report.html ${scripts})

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(qdist ${sources} ${CMAKE_CURRENT_BINARY_DIR}/report_page.c)
target_link_libraries(qdist PRIVATE qd_mpi qd_reader qd_catalog qd_formats_synth qd_formats_gguf qd_runtimes_llama_cpp qd_runtimes_marian
  qd_runtimes_compressed_tensors)
target_compile_definitions(qdist PRIVATE QDIST_VERSION="${PROJECT_VERSION}")
set_target_properties(qdist PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Under these names the program stands in for Marian's tools.
set(links marian-conv extract_stats.py)
set(QDIST_LINK_NAMES ${links} PARENT_SCOPE)
foreach(link ${links})
  add_custom_command(TARGET qdist POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink qdist ${PROJECT_BINARY_DIR}/${link} VERBATIM)
endforeach()
