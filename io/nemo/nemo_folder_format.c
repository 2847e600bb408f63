#include "format.h"

const qd_format qd_format_nemo_folder = {.name = "nemo-dir", .summary = "a NeMo or Megatron-LM folder"};
