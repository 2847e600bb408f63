#include "format.h"

const qd_format qd_format_npz = {.name = "npz", .summary = "a zip of NumPy arrays"};
