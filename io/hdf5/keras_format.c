#include "format.h"

const qd_format qd_format_keras = {.name = "keras", .summary = "a Keras archive"};
