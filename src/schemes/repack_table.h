/* One row an exact repack (repack.h). */
