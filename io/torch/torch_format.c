#include "format.h"

const qd_format qd_format_torch = {.name = "pt", .summary = "a file of torch.save"};
