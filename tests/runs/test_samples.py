"""Checkpoints from the real writers, against what the real loaders read from them."""

import json

import pytest

from support import catalog, hdf5_files, qdist
from support.tensors import fingerprints

SAMPLES_FOLDER = qdist.REPOSITORY.parent / "shared/data/checkpoints"

# A new source format joins by its samples' rows.
SAMPLES = {
    "st_dtypes.safetensors": catalog.SAFETENSORS,
    "st_fp8_block_scales.safetensors": catalog.SAFETENSORS,
    "st_names.safetensors": catalog.SAFETENSORS,
    "st_tied.safetensors": catalog.SAFETENSORS,
    "sharded_safetensors": catalog.HF,
    "h5_big_endian.h5": catalog.H5,
    "h5_chunked_gzip.h5": catalog.H5,
    "h5_contiguous.h5": catalog.H5,
    "keras_bf16.weights.h5": catalog.H5,
    "keras_legacy.h5": catalog.H5,
}

pytestmark = pytest.mark.skipif(not SAMPLES_FOLDER.is_dir(), reason=f"no samples in {SAMPLES_FOLDER}")


def expected_tensors(sample):
    return json.loads((SAMPLES_FOLDER / f"{sample}.expected.json").read_bytes())["tensors"]


@pytest.mark.parametrize(("sample", "form"), SAMPLES.items(), ids=str)
def test_a_sample_is_read_and_restored_exactly(sample, form):
    assert qdist.inspect(SAMPLES_FOLDER / sample)["format"] == form.name
    qdist.convert(SAMPLES_FOLDER / sample, "out.qd", ranks=2)
    assert fingerprints(catalog.QD.read("out.qd")) == expected_tensors(sample)
    qdist.restore("out.qd", "back")
    assert fingerprints(form.read("back")) == expected_tensors(sample)
    if form is catalog.H5:
        assert hdf5_files.describe("back") == hdf5_files.describe(SAMPLES_FOLDER / sample)
