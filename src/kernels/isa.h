/* The choice of kernel level. */
#ifndef QD_ISA_H
#define QD_ISA_H

#include "status.h"

/* The level in use: the best that the CPU has, lowered by QDIST_ISA. */
const char *qd_isa_name(void);

/* QD_USAGE if QDIST_ISA names no level. A level above the CPU's is no error: one job may span unlike hosts.
 */
qd_status qd_isa_check(void);

#endif
