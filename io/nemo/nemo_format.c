#include "format.h"

const qd_format qd_format_nemo = {.name = "nemo", .summary = "a NeMo archive"};
