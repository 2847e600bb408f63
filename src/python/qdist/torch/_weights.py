"""An archive's tensors as a state dict, or as a module's weights."""

from typing import Any, NamedTuple

import torch

from qdist._archive import Archive, FilePath
from qdist._tensors import TensorInfo, TensorList
from qdist.torch._embeddings import Table
from qdist.torch._sources import check_float, open_reader, own_dtype, tensors_of


def _read(tensors: TensorList, index: int, dtype: torch.dtype | None) -> torch.Tensor:
    reader, read_dtype = open_reader(tensors, index, dtype)
    tensor = torch.from_numpy(reader.read()).view(read_dtype)
    return tensor.to(dtype) if dtype is not None and tensors.describe(index).is_float else tensor


def load_state_dict(
    source: Archive | FilePath, *, dtype: torch.dtype | None = None
) -> dict[str, torch.Tensor]:
    """Every tensor, on the CPU, in its original dtype or with floats as `dtype`. Tied names share one."""
    check_float(dtype)
    tensors = tensors_of(source)
    state: dict[str, torch.Tensor] = {}
    for index in range(len(tensors)):
        info = tensors.info(index)
        state[info.name] = _read(tensors, index, dtype) if info.tied_to is None else state[info.tied_to]
    return state


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _check_targets(module: torch.nn.Module, targets: dict[str, Any], infos: dict[str, TensorInfo]) -> None:
    held = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for name, target in targets.items():
        if name not in infos:
            continue
        if id(target) not in held or target.is_meta or torch.nn.parameter.is_lazy(target):
            raise ValueError(
                f"the module has no memory of its own for {name!r}; "
                "use module.load_state_dict(qdist.torch.load_state_dict(path), assign=True)"
            )
        shape = infos[name].shape
        if infos[name].dtype == "F4":
            own_dtype(infos[name])
            shape = (*shape[:-1], shape[-1] // 2)
        if shape != tuple(target.shape):
            raise ValueError(f"{name!r} is {shape} in the archive, but {tuple(target.shape)} in the module")


def load_into(module: torch.nn.Module, source: Archive | FilePath, *, strict: bool = True) -> UnmatchedKeys:
    """Fills a module's parameters and buffers, holding one decoded tensor at a time.

    Names and shapes are checked before anything changes. A tensor that the module has under several names
    needs only one of them, and the tables that qdist's modules serve are not decoded.
    """
    tensors = tensors_of(source)
    infos = {info.name: info for info in map(tensors.info, range(len(tensors)))}
    targets = module.state_dict(keep_vars=True)
    fills = {id(target): (name, target) for name, target in targets.items() if name in infos}
    served = {child._reader.info.name for child in module.modules() if isinstance(child, Table)}
    unmatched = UnmatchedKeys(
        missing_keys=[name for name, target in targets.items() if id(target) not in fills],
        unexpected_keys=[name for name in infos if name not in targets and name not in served],
    )
    if strict and any(unmatched):
        raise ValueError(f"{tensors.path} does not fit the module: {unmatched}; strict=False loads the rest")
    _check_targets(module, targets, infos)
    with torch.no_grad():
        for name, target in fills.values():
            dtype = target.dtype if target.is_floating_point() else None
            target.copy_(_read(tensors, tensors.find(name), dtype))
    return unmatched
