/* One row a layout of packed weights (io/runtimes/packed/packed.h). The first that claims a key gets it. */
LAYOUT(gptq)
LAYOUT(bitsandbytes_4)
LAYOUT(bitsandbytes_8)
