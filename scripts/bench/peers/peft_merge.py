"""peft_merge.py BASE ADAPTER OUTPUT THREADS F32: PEFT's load, merge and save, in the base's own type.

With F32 as 1 the factors are multiplied in F32, which is PEFT's default, and with 0 in the base's type.
"""

import sys

import peft
import torch
import transformers


def main() -> None:
    base, adapter, output, threads, is_f32 = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    adapted = peft.PeftModel.from_pretrained(
        model, adapter, low_cpu_mem_usage=True, autocast_adapter_dtype=is_f32 == "1"
    )
    adapted.merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    main()
