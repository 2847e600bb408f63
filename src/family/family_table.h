/* One row for each family. The includer defines FAMILY. */
FAMILY(llama)
FAMILY(mistral)
FAMILY(mixtral)
FAMILY(qwen2)
FAMILY(qwen2_moe)
FAMILY(qwen3)
FAMILY(qwen3_moe)
FAMILY(gemma2)
