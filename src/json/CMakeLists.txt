pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET GLOBAL json-c>=0.15)

qdist_layer(qd_json json_text.c)
target_link_libraries(qd_json PUBLIC qd_core PkgConfig::JSON_C)
