/* One row an exact repack (repack.h). */
REPACK(mxfp4)
REPACK(nvfp4)
REPACK(mxfp4_packed)
REPACK(nvfp4_packed)
REPACK(integers_q4_0)
REPACK(integers_q4_1)
REPACK(integers_q5_0)
REPACK(integers_q8_0)
