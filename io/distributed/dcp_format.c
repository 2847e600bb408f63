#include "format.h"

const qd_format qd_format_dcp = {.name = "dcp", .summary = "a torch distributed checkpoint"};
