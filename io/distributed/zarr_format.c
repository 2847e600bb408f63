#include "format.h"

const qd_format qd_format_zarr = {.name = "zarr", .summary = "a Megatron zarr checkpoint"};
