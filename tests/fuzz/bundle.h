/* Several files as one fuzz input. A change to a member of a real container would mostly break a size, an
 * offset or a checksum, and never reach the member's parser; so the container is made after the change.
 *
 *     #bundle folder|zip|tar|qd
 *     #file NAME
 *     any bytes
 *     #file NAME
 *     ...
 */
#ifndef FUZZ_BUNDLE_H
#define FUZZ_BUNDLE_H

#include "targets.h"

/* Makes FUZZ_INPUT: the container that a bundle describes, or else a file of these very bytes. Fails if the
 * container cannot hold the members. */
qd_status fuzz_write_input(fuzz_bytes input);

#endif
