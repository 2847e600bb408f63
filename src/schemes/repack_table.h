/* One row an exact repack (repack.h). */
REPACK(mxfp4)
REPACK(nvfp4)
