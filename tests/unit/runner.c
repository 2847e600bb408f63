/* Runs a program's cases under CUnit. */
#include "harness.h"

#include <CUnit/Basic.h>
#include <stdlib.h>
#include <string.h>

void unit_record(const char *failure, const char *file, unsigned line) {
    CU_assertImplementation(!failure, line, failure ? failure : "", file, "", CU_FALSE);
}

int main(int argc, char **argv) {
    if (argc < 1 || CU_initialize_registry() != CUE_SUCCESS) return EXIT_FAILURE;
    CU_set_error_action(CUEA_ABORT);
    CU_pSuite suite =
        CU_add_suite_with_setup_and_teardown(basename(argv[0]), NULL, NULL, NULL, unit_end_case);
    for (const unit_case *test = unit_cases; test->name; test++) CU_add_test(suite, test->name, test->run);
    CU_basic_set_mode(CU_BRM_VERBOSE);
    CU_basic_run_tests();
    bool passed = CU_get_number_of_failure_records() == 0 && CU_get_number_of_asserts() > 0;
    CU_cleanup_registry();
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
