#include "format.h"

const qd_format qd_format_npy = {.name = "npy", .summary = "one NumPy array"};
