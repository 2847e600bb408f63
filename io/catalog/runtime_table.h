/* One row a runtime. Of those that load one format, the one that demands most comes first. */
RUNTIME(compressed_tensors)
RUNTIME(transformers)
RUNTIME(transformers_bin)
RUNTIME(llama_cpp)
RUNTIME(fbtt)
RUNTIME(marian)
RUNTIME(marian_upstream)
RUNTIME(megatron)
