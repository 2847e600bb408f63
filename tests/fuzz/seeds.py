"""`python -m fuzz.seeds FOLDER TARGET...`, in tests/, writes each target's first inputs to FOLDER/TARGET."""

import argparse
import collections
import contextlib
import functools
import gzip
import io
import json
import os
import pickle
import re
import shutil
import sys
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint

from support import (
    adapter_files,
    calibrating,
    catalog,
    fbtt_files,
    fp4_files,
    gguf_files,
    hf_folders,
    integer_folders,
    llama_folders,
    marian_files,
    meta_files,
    nemo_files,
    qdist,
    safetensors_files,
    tiny_models,
    tokenizer_files,
)
from support.folders import write_files
from support.tensors import gaussian, random_bits

MAX_SEED_BYTES = 128 << 10
TRAINING = qdist.REPOSITORY / "tests/data/training"
TENSORS = {"a.weight": gaussian(3, 5), "b": gaussian(2, dtype="F32"), "c": random_bits("I64")}
FP8_TENSORS = {"w.weight": random_bits("F8_E4M3", 3, 5), "w.weight_scale_inv": gaussian(2, 3, dtype="F32")}
FP8_CONFIG = {"config.json": b'{"a": 1, "quantization_config": {"weight_block_size": [2, 2]}, "b": []}'}


def bundle(container, members):
    """The layout is in bundle.h."""
    parts = (b"\n#file %s\n%s" % (name.encode(), content) for name, content in members.items())
    return f"#bundle {container}".encode() + b"".join(parts)


def without_crcs(content):
    """A CRC of zero is not checked, which lets a change inside a nested zip through."""
    head, *entries = content.split(b"PK\1\2")
    return b"PK\1\2".join([head, *(entry[:12] + bytes(4) + entry[16:] for entry in entries)])


def tar_members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def inputs_from(path):
    """A checkpoint as it is, and as a bundle of its members."""
    path = Path(path)
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.is_file())
        yield without_crcs(bundle("folder", {str(f.relative_to(path)): f.read_bytes() for f in files}))
        return
    content = path.read_bytes()
    yield content
    if content.startswith(b"PK"):
        yield without_crcs(content)
        with zipfile.ZipFile(path) as file, contextlib.suppress(zipfile.BadZipFile):
            members = bundle("zip", {name: file.read(name) for name in file.namelist()})
            yield from dict.fromkeys([members, members.replace(b"byteorder\nlittle", b"byteorder\nbig")])
    elif path.suffix == ".nemo":
        yield without_crcs(bundle("tar", tar_members(path)))


def archive_bundle(path):
    """Leaves out HDF5's own bytes, which the reader never looks at."""
    content, members, weights = Path(path).read_bytes(), tar_members(path), b""
    lines = [json.loads(line) for line in members["manifest.jsonl"].splitlines()]
    for part in (part for line in lines for part in line.get("parts", [])):
        start, part["offset"] = part["offset"], 4096 + len(weights)
        weights += content[start : start + part["bytes"]]
    manifest = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return bundle("qd", members | {"weights.h5": weights, "manifest.jsonl": manifest.encode()})


def samples(*globs):
    paths = (path for glob in globs for path in sorted(qdist.SAMPLES_FOLDER.glob(glob)))
    return [path for path in paths if path.suffix != ".json"]


def written_once(sources):
    """Each function gets a folder of its own, so that their names cannot collide."""

    @functools.cache
    def paths():
        before, folder = Path.cwd(), Path(tempfile.mkdtemp(dir=".")).resolve()
        os.chdir(folder)
        written = [folder / source for source in sources()]
        os.chdir(before)
        return written

    return paths


@written_once
def safetensors_sources():
    safetensors_files.write("plain.safetensors", TENSORS, {"format": "pt"})
    hf_folders.write("sharded", TENSORS, side_files={"config.json": b"{}"})
    hf_folders.write("fp8", FP8_TENSORS, 1, FP8_CONFIG)
    return ["plain.safetensors", "sharded", "fp8", *samples("st_dtypes*", "st_names*")]


@written_once
def numpy_sources():
    arrays = {"a": np.arange(6, dtype=">i2").reshape(2, 3).T, "b/c": np.float32(1), "text": np.array(["x"])}
    np.save("one.npy", arrays["a"])
    np.savez("stored.npz", **arrays, opaque=gaussian(2).array)
    np.savez_compressed("deflated.npz", **arrays)
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 0
    np.savez("zip64.npz", **arrays)
    zipfile.ZIP64_LIMIT = limit
    return ["one.npy", "stored.npz", "deflated.npz", "zip64.npz", *samples("*.np[yz]")]


def python_objects():
    cycle = [1]
    cycle.append({"self": cycle})
    plain = [None, True, -1, 2**31, -(2**70), 0.5, "é", b"\xff", bytearray(2), (), (1, 2, 3, 4), {1}]
    return [plain, cycle, frozenset("a"), collections.OrderedDict(a=1), argparse.Namespace(a=Path("b"))]


@written_once
def torch_sources():
    weight = torch.arange(12.0).reshape(3, 4)
    objects = {
        "bare": weight.bfloat16(),
        "views": {"a": weight, "tied": weight, "t": weight.T, "part": weight[1:, ::2], 1: [weight[0, 0]]},
        "module": torch.nn.Linear(2, 1),
        "training": {"state_dict": torch.nn.Linear(2, 1).state_dict(), "other": python_objects()},
        "flags": (torch.ones(2, dtype=torch.complex64).conj(), torch.ones(2).to(torch.uint16)),
    }
    for name, value in objects.items():
        torch.save(value, f"{name}.pt")
    torch.save(objects["training"], "protocol4.pt", pickle_protocol=4)
    torch.save(objects["views"], "legacy.pt", _use_new_zipfile_serialization=False)
    written = [f"{name}.pt" for name in [*objects, "protocol4", "legacy"]]
    return [*written, *samples("*.pt", "*.pth", "*.ckpt", "sharded_bin")]


def saved(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


@written_once
def distributed_sources():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        torch.distributed.checkpoint.save({"a": {"b": torch.ones(3, 2).T}, "step": 1}, checkpoint_id="dcp")
    array = {"zarr_format": 2, "shape": [3, 2], "chunks": [2, 2], "dtype": "bfloat16", "order": "C"}
    array |= dict.fromkeys(["compressor", "filters", "fill_value"])
    files = {"a/.zarray": json.dumps(array).encode(), "a/0.0": bytes(8), "a/1.0": bytes(8)}
    files |= {"metadata.json": b'{"sharded_backend": "zarr"}', "b._extra_state/shard_0_1.pt": saved(None)}
    write_files("zarr", files)
    safetensors_files.write("matrix.safetensors", {"a": gaussian(4, 3)})
    qdist.convert("matrix.safetensors", "chunked", "--to", "dcp", "--shard-size", "12")
    return ["dcp", "zarr", "chunked", *samples("dcp_*", "megatron_*")]


def rank_state(prefix):
    shapes = {
        "embedding.word_embeddings.weight": (3, 2),
        "decoder.layers.0.self_attention.linear_qkv.weight": (3, 2),
        "decoder.layers.0.mlp.linear_fc1.weight": (2, 2),
        "decoder.layers.0.mlp.linear_fc2.weight": (2, 1),
    }
    state = {prefix + name: torch.ones(shape) for name, shape in shapes.items()}
    return state | {f"{prefix}decoder.layers.0.mlp.linear_fc1._extra_state": None}


@written_once
def nemo_sources():
    sizes = {"hidden_size": 2, "ffn_hidden_size": 2, "num_attention_heads": 2, "num_layers": 2}
    sizes |= {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    sizes |= {"make_vocab_size_divisible_by": 3, "activation": "fast-swiglu"}
    text = "".join(f"{key}: {value}\n" for key, value in sizes.items()) + "encoder:\n  a: [&b 1, *b]\n"
    config, weights = {nemo_files.CONFIG: text.encode()}, saved(rank_state("model."))
    ranks = [(0, 0), (0, 1), (1, 0), (1, 1)]
    nemo_files.pack("whole.nemo", config | {nemo_files.WEIGHTS: weights, "words.txt": b"a"}, "w:gz")
    parts = {f"tp_rank_{t:02}_pp_rank_{p:03}/{nemo_files.WEIGHTS}": weights for t, p in ranks}
    nemo_files.pack("ranks.nemo", config | parts)
    training = saved(
        {"args": argparse.Namespace(**sizes), "checkpoint_version": 3.0, "model": rank_state("")}
    )
    write_files(
        "megatron", {f"iter_0000001/mp_rank_{t:02}_{p:03}/model_optim_rng.pt": training for t, p in ranks}
    )
    write_files("megatron", {"latest_checkpointed_iteration.txt": b"1"})
    write_files("nemo2", {"context/model.yaml": text.encode(), "context/io.json": b"{}"})
    shutil.copytree(distributed_sources()[0], "nemo2/weights")
    return ["whole.nemo", "ranks.nemo", "megatron", "nemo2", *samples("nemo*")]


def tiny_llama(folder, **settings):
    config = llama_folders.config(n_layers=2, width=8, ffn=4, **settings)
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4, "vocab_size": 8}
    weights = llama_folders.tensors(config)
    llama_folders.write(folder, config, weights)
    return weights


@written_once
def megatron_sources():
    tiny_llama("served")
    outputs = {
        "torch_dist": ["--to", "megatron"],
        "rank_folders": ["--to", "megatron", "--parallel", "tp=2,pp=2"],
        "lowered.nemo": [],
    }
    for output, options in outputs.items():
        qdist.convert("served", output, *options)
    with tarfile.open(TRAINING / "megatron.tar.xz") as tar:
        tar.extractall("saved", filter="data")
    return [*outputs, *sorted(Path("saved").glob("*/[tpe]*"))]


@written_once
def zero_sources():
    with tarfile.open(TRAINING / "deepspeed.tar.xz") as tar:
        tar.extractall("zero", filter="data")
    for step in Path("zero").glob("*/global_step1"):
        shutil.rmtree(step)
    return [path for path in sorted(Path("zero").iterdir()) if path.is_dir()]


@written_once
def lora_sources():
    tokens = {
        f"{adapter_files.PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta": gaussian(2, 8)
    }
    head = {f"{adapter_files.PREFIX}score.weight": gaussian(2, 8)}
    cases = {
        "patterns": ({}, {"rank_pattern": {r"layers\.\d\..*q_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
        "dora": (tokens, {"use_dora": True, "use_rslora": True, "trainable_token_indices": [1, 5]}),
        "classifier": (head, {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}),
    }
    for folder, (others, config) in cases.items():
        weights = tiny_llama(folder, tie_word_embeddings=True)
        factors = adapter_files.factors(weights, rank=2, dora="use_dora" in config)
        adapter_files.write(folder, factors | others, r=2, **config)
    return list(cases)


@written_once
def verl_sources():
    return [TRAINING / "fsdp" / name for name in ("dtensor", "hybrid", "sharded_tensor")]


@written_once
def meta_sources():
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "n_kv_heads": 1, "norm_eps": 1e-5}
    meta_files.write("llama", sizes | {"multiple_of": 2}, n_ranks=2, ffn=4, vocabulary=6)
    write_files("llama", {"tokenizer.model": tokenizer_files.tiktoken()})
    experts = {"hidden_dim": 4, "sliding_window": 4, "moe": {"num_experts": 2, "num_experts_per_tok": 1}}
    meta_files.write("mixtral", sizes | experts, ffn=4, vocabulary=16)
    write_files("mixtral", {"tokenizer.model": tokenizer_files.sentencepiece(has_bytes=False)})
    return ["llama", "mixtral"]


def checkpoint_seeds(sources):
    return lambda: (seed for path in sources() for seed in inputs_from(path))


def archive_seeds():
    released = sorted((qdist.REPOSITORY / "tests/data").glob("*.qd"))
    yield released[0].read_bytes()
    yield from map(archive_bundle, released)
    for sources in SOURCES.values():
        for source in sources()[:N_ARCHIVED_SOURCES]:
            for options in [], ["--rename", "^=x."]:
                qdist.convert(source, "seed.qd", "--force", *options)
                yield archive_bundle("seed.qd")


@written_once
def fbtt_sources():
    cached = fbtt_files.with_cache(fbtt_files.random_module([2, 3], [2, 2], [2]), n_columns=4)
    batched = fbtt_files.random_module([2, 1, 2], [1, 2, 2], [2, 3], n_tables=2)
    fbtt_files.write_folder("cached", cached, {"": {"num_embeddings": 5, "tt_q_shapes": [2, 2]}})
    fbtt_files.write_folder(
        "batched",
        fbtt_files.under("emb", batched) | {"bias": gaussian(2).array.astype(np.float32)},
        {
            "emb": {
                "num_embeddings": 4,
                "tt_p_shapes": [2, 1, 2],
                "tt_q_shapes": [1, 2, 2],
                "tt_ranks": [2, 3],
            }
        },
    )
    return ["cached", "batched"]


def tar_seeds():
    for dialect in tarfile.PAX_FORMAT, tarfile.GNU_FORMAT:
        stream = io.BytesIO()
        with tarfile.open(fileobj=stream, mode="w", format=dialect) as tar:
            for name, kind in {
                "./d": tarfile.DIRTYPE,
                "é" * 60: tarfile.REGTYPE,
                "l": tarfile.LNKTYPE,
            }.items():
                member = tarfile.TarInfo(name)
                member.type = kind
                member.size = 3 * member.isfile()
                member.linkname = "é" * 60 * member.islnk()
                tar.addfile(member, io.BytesIO(b"abc"))
            content = stream.getvalue()
        yield content
        yield gzip.compress(content)
        # Far enough apart for an access point in each member.
        yield gzip.compress(content + bytes(1 << 20)) + gzip.compress(b"x" * (1 << 20)) + bytes(9)


def recipe_seeds():
    for scheme in catalog.SCHEMES:
        yield f"--scheme {scheme}\n--rule *kernel={scheme}".encode()
    yield b"--include model.*\n--exclude *[0-9]*\n--rule *=int4"
    yield b"--rename ^model\\.(layers)\\.(\\d+)=\\2.\\1\n--rename \\=|$=_"
    for options in "rank=2x3:p=3x3x4:q=4x6x6", "ratio=4:cores=int8:reorder", "error=0.9:cores=f16:sample":
        yield f"--rule *mlp*=tt:{options}".encode()
    yield b"--scheme tt:rank=2,int4,int8\n--max-error 0.1"


def text_seeds():
    text = "ab a  b's<0> <x>12\r\ne\u0307\u0323 你好</s>"
    corpora = [text.encode(), text.encode("utf-16"), b'{"text": "a\\u0000b"}\n\n{"text": "ab", "x": [1]}']
    pattern = r"(?i:'s)|[\p{L}&&[^\p{Han}]]+|\d{1,3}\b|[^\s[.,]]\u0041|\s+(?!\S)|\w$"
    splitters = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithNext", "invert": True},
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "Digits"},
        {"type": "ByteLevel", "add_prefix_space": True},
    ]
    normalizers = [
        {"type": "NFKC"},
        {"type": "Strip", "strip_left": True},
        {"type": "Replace", "pattern": {"String": "b"}, "content": "ab"},
    ]
    steps = {"pre_tokenizer": {"pretokenizers": splitters}, "normalizer": {"normalizers": normalizers}}
    flagged = tokenizer_files.added("<0>", " ", first=10, lstrip=True, single_word=True, normalized=True)
    more = [
        {"tokenizer.json": tokenizer_files.byte_level(**steps, added_tokens=flagged)},
        tokenizer_files.SAMPLES[3] | {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}},
    ]
    for files in [*tokenizer_files.SAMPLES, *more]:
        members = {name: v if isinstance(v, bytes) else json.dumps(v).encode() for name, v in files.items()}
        yield from (bundle("folder", members | {"corpus": corpus}) for corpus in corpora)
    for ids in [np.arange(5, dtype="u1"), np.arange(6, dtype=">i8").reshape(2, 3).T]:
        np.save("ids.npy", ids)
        yield Path("ids.npy").read_bytes()


@written_once
def marian_sources():
    arrays = {"Wemb": gaussian(3, 16), "a_ffn_W1": gaussian(16, 16), "a_ffn_W2": gaussian(16, 16)}
    config = {"transformer-dim-ffn": 16, "dim-vocabs": [3, 3]}
    marian_files.save("in.npz", {name: t.cast("F32").array for name, t in arrays.items()}, config)
    for kind in "float32", "intgemm8", "intgemm16", "packed16", "packed8avx2":
        form = ["--upstream"] * (kind == "intgemm16")
        qdist.succeeds("marian-conv", "-g", kind, "-f", "in.npz", "-t", f"{kind}.bin", "--no-pad", *form)
        yield f"{kind}.bin"


SETTINGS = b"""general.name=mistral-1M
general.tags=["a", "b"]
general.sampling.top_k=-3
llama.context_length=77
llama.rope.freq_base=1e3
llama.expert_weights_norm=false
a.b=[1, 2.5]
tokenizer.ggml.eos_token_id=3
tokenizer.chat_template.tools={{ a }}
"""
ROPES = [
    {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "linear"},
    {"rope_type": "yarn"},
]


def sources_for_the_way_back():
    """Each kind of tokenizer and rope as a GGUF, and a folder whose entries are changed by --set."""
    for number, files in enumerate(tokenizer_files.SAMPLES):
        rope = ROPES[number % len(ROPES)] | {"factor": 8, "original_max_position_embeddings": 64}
        experts = {"model_type": "mixtral", "num_local_experts": 2} if number % 4 == 3 else {}
        tokenizer_files.write(f"back-{number}", files, width=16, rope_scaling=rope, **experts)
        qdist.convert(f"back-{number}", f"back-{number}.gguf")
        yield f"back-{number}.gguf"
    tokenizer_files.write("settings", tokenizer_files.SAMPLES[0] | {"set.txt": SETTINGS})
    yield "settings"


@written_once
def gguf_sources():
    llama_folders.write("llama", llama_folders.config(n_layers=1, width=32, ffn=32, vocabulary=4))
    yield "llama"
    qdist.convert("llama", "floats.gguf")
    yield "floats.gguf"
    for scheme in gguf_files.ALL_SCHEMES:
        gguf_files.write(
            "in.gguf",
            {"output.weight": gaussian(2, 256, dtype="F32").array},
            prepare=lambda w: w.add_array("b", ["c"]),
        )
        qdist.convert("in.gguf", f"{scheme}.gguf", "--rule", f"*={scheme}")
        yield f"{scheme}.gguf"
    experts = {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1}
    for number, write in enumerate([gguf_files.write_imatrix, gguf_files.write_older_imatrix]):
        name = f"imatrix-{number}"
        llama_folders.write(name, llama_folders.config(n_layers=1, width=32, ffn=32, vocabulary=4, **experts))
        qdist.convert(name, f"{name}.gguf")
        write(f"{name}/imatrix", gguf_files.plausible_sums(f"{name}.gguf"))
        yield name
    calibrating.write_model("hessians", n_layers=1, width=32, ffn=32, **experts)
    calibrating.write_text()
    calibrating.calibrate("hessians/imatrix", "--sensitivities", model="hessians")
    sizing = "--imatrix", "hessians/imatrix", "--bits", 7, "--save-types", "hessians/types"
    qdist.convert("hessians", "hessians.gguf", *sizing)
    yield "hessians"
    for number, layout in enumerate(fp4_files.LAYOUTS):
        settings = llama_folders.config(n_layers=1, width=64, ffn=64, vocabulary=4)
        llama_folders.write(f"fp4-{number}", *fp4_files.packed_llama(layout, settings)[0])
        qdist.convert(f"fp4-{number}", f"fp4-{number}.gguf")
        yield from (f"fp4-{number}", f"fp4-{number}.gguf")
    stack, _ = fp4_files.gpt_oss_experts("experts.down_proj", 2, 32, 3, np.random.default_rng(0))
    stack["experts.gate_up_proj"] = random_bits("F8_E4M3", 2, 3, 5)
    stack["experts.gate_up_proj_scale_inv"] = random_bits("U8", 2, 2, 3)
    hf_folders.write("stacks", stack, 1, FP8_CONFIG)
    yield "stacks"
    for number, scheme in enumerate(["int8", "int4:group=16:asym", "fp8"]):
        qdist.convert("llama", f"compressed-{number}", "--to", "hf", "--scheme", scheme)
        yield f"compressed-{number}"
    for name in integer_folders.SAMPLES:
        integer_folders.write_sample(name, folder=name)
        yield name
    for settings in integer_folders.GPTQ, integer_folders.AWQ:
        name = settings["quant_method"]
        sizes = {"width": 64, "ffn": 32, "vocabulary": 4}
        integer_folders.llama(name, settings, sizes=sizes, side_files={"quantize_config.json": settings})
        yield name
    for number, files in enumerate(tokenizer_files.SAMPLES):
        tokenizer_files.write(f"tokenizer-{number}", files)
        yield f"tokenizer-{number}"
    files = {
        "modules.json": [{"type": "sentence_transformers.models.Pooling", "path": "p"}],
        "p/config.json": {"pooling_mode": ["mean"], "include_prompt": True},
        "generation_config.json": {"do_sample": True, "top_k": 5, "repetition_penalty": 1.1},
    }
    settings = {"model_type": "mistral", "architectures": ["MistralModel"], "sliding_window": 9}
    settings |= {
        "layer_types": ["sliding_attention"],
        "rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8},
    }
    tokenizer_files.write("embedder", tokenizer_files.SAMPLES[0] | files, **settings)
    yield "embedder"
    yield from sources_for_the_way_back()


def narrowed(settings: dict[str, Any]) -> dict[str, Any]:
    """An eighth of each width but the heads', which ropes divide, and the samples' vocabulary."""
    changed = {}
    for key, value in settings.items():
        if key.endswith("_config"):
            changed[key] = narrowed(value)
        elif key.startswith("vocab_size"):
            changed[key] = 280
        elif value and re.search(
            r"(hidden|intermediate)_size|_lora_rank|^(n_embd|d_model|d_ff|embed_dim)$", key
        ):
            changed[key] = value // 8
    return settings | changed


# Sizes that depend on the width, and settings that llama.cpp demands.
FAMILY_SETTINGS = {
    "deepseek_v2": {"topk_method": "greedy"},
    "deepseek_v4": {"compress_rates": {"heavily_compressed_attention": 128}, "index_head_dim": 128},
    "kimi_linear": {"linear_head_dim": 16},
    "gpt_neox": {"num_attention_heads": 2},
    "mamba2": {"head_dim": 4},
    "qwen2_vl": {"text_config": {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}},
}
FAMILY_SETTINGS["qwen2_5_vl"] = FAMILY_SETTINGS["qwen2_vl"]


def family_seeds() -> Iterator[bytes]:
    """Each family's config, alone and with its tensors. Those repeat one stored value, so that mutations fall
    on settings, names and shapes."""
    tokenizer = {"tokenizer.json": json.dumps(tokenizer_files.byte_level()).encode()}
    for name, (_, settings) in tiny_models.MODELS.items():
        sizes = narrowed(settings)
        for key, value in FAMILY_SETTINGS.get(name, {}).items():
            sizes[key] = sizes[key] | value if isinstance(value, dict) else value
        config, loader = tiny_models.config(name, **sizes), tiny_models.auto_class(name)
        with torch.device("meta"):
            model = loader.from_config(config) if hasattr(loader, "from_config") else loader(config)
        config.architectures = [type(model).__name__]
        one = {True: torch.ones(()), False: torch.ones((), dtype=torch.int64)}
        state = {key: one[t.is_floating_point()].expand(t.shape) for key, t in model.state_dict().items()}
        files = {"config.json": json.dumps(config.to_diff_dict(), separators=(",", ":")).encode()}
        yield without_crcs(bundle("folder", files | tokenizer | {"pytorch_model.bin": saved(state)}))
        first = saved(dict([state.popitem()]))
        yield without_crcs(bundle("folder", files | {"tokenizer.json": b"{}", "pytorch_model.bin": first}))


SOURCES = {
    "gguf": gguf_sources,
    "safetensors": safetensors_sources,
    "numpy": numpy_sources,
    "torch": torch_sources,
    "distributed": distributed_sources,
    "nemo": nemo_sources,
    "megatron": megatron_sources,
    "zero": zero_sources,
    "lora": lora_sources,
    "verl": verl_sources,
    "meta": meta_sources,
    "fbtt": fbtt_sources,
    "marian": marian_sources,
}
N_ARCHIVED_SOURCES = 4
SEEDS = {name: checkpoint_seeds(sources) for name, sources in SOURCES.items()} | {
    "archive": archive_seeds,
    "reader": archive_seeds,
    "families": family_seeds,
    "tar": tar_seeds,
    "recipe": recipe_seeds,
    "text": text_seeds,
    "pickle": lambda: (pickle.dumps(value, protocol) for value in python_objects() for protocol in range(6)),
}


def main(folder, *targets):
    folder = Path(folder).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for target in targets:
            (folder / target).mkdir(parents=True, exist_ok=True)
            for number, seed in enumerate(SEEDS[target]()):
                if len(seed) <= MAX_SEED_BYTES:
                    (folder / target / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
