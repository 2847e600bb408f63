add_subdirectory(unit)
add_subdirectory(scale)

add_executable(evaluate support/evaluate.c)
target_link_libraries(evaluate PRIVATE qd_mpi qd_catalog)

add_executable(logits support/logits.c)
target_link_libraries(logits PRIVATE qd_mpi qd_catalog qd_forward)

add_executable(tokenize support/tokenize.c)
target_link_libraries(tokenize PRIVATE qd_catalog)

find_program(QDIST_PYTHON python3 DOC "The Python that has the packages of tests/requirements.txt")
find_package(MPI REQUIRED COMPONENTS C)
if(NOT QDIST_PYTHON)
  message(FATAL_ERROR "The tests need Python 3; set QDIST_PYTHON to an interpreter")
endif()

add_library(fault_injector MODULE support/fault_injector.c)
# It is loaded ahead of a sanitizer's runtime, so it cannot depend on one.
target_compile_options(fault_injector PRIVATE -fno-sanitize=all)
target_link_options(fault_injector PRIVATE -fno-sanitize=all)
target_link_libraries(fault_injector PRIVATE ${CMAKE_DL_LIBS})

set(pytest_environment
  QDIST_BINARY=${PROJECT_BINARY_DIR}/qdist
  QDIST_MPIEXEC=${MPIEXEC_EXECUTABLE}
  QDIST_FAULT_INJECTOR=$<TARGET_FILE:fault_injector>
  QDIST_SANITIZED=$<BOOL:${QDIST_SANITIZE}>
  # The tests use no plugin, and those that other packages bring slow every start.
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  # uv installs no bytecode, and compiling torch again would take each process longer than most of its tests.
  PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/bytecode
  PYTHONDONTWRITEBYTECODE=)

function(add_pytest name label)
  add_test(NAME ${name} COMMAND ${QDIST_PYTHON} -m pytest --color=no --continue-on-collection-errors ${ARGN})
  set_tests_properties(${name} PROPERTIES
    LABELS ${label}
    ENVIRONMENT "${pytest_environment}"
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in "
    TIMEOUT 1800)
endfunction()

# Importing torch and transformers takes longer than most files' tests, so those that do share two processes.
file(GLOB interop_files CONFIGURE_DEPENDS interop/test_*.py)
set(with_torch)
foreach(test_file ${interop_files})
  file(STRINGS ${test_file} imports REGEX "^(import|from) (torch|transformers)")
  # test_dcp.py forks ranks, which is unsafe once other tests have started threads.
  if(imports AND NOT test_file MATCHES "/test_dcp.py$")
    list(APPEND with_torch ${test_file})
  endif()
endforeach()
add_pytest(families families ${CMAKE_CURRENT_SOURCE_DIR}/families)
add_pytest(interop.with_torch interop ${with_torch})

foreach(label runs interop cluster)
  file(GLOB test_files CONFIGURE_DEPENDS ${label}/test_*.py)
  list(REMOVE_ITEM test_files ${with_torch})
  foreach(test_file ${test_files})
    get_filename_component(topic ${test_file} NAME_WE)
    string(REGEX REPLACE "^test_" "${label}." test_name ${topic})
    add_pytest(${test_name} ${label} ${test_file})
  endforeach()
endforeach()

# The longest start first, so that none ends alone.
set_tests_properties(cluster.slurm families interop.with_torch PROPERTIES COST 1000)
