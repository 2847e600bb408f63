"""What all families share."""

import pytest

from support import families, llama_cpp, tiny_models

MIXTRAL = tiny_models.TEXT["olmoe"]


@llama_cpp.needed
@pytest.mark.parametrize("fused", [False, True])
def test_experts_come_separate_or_fused(fused, monkeypatch):
    monkeypatch.setitem(tiny_models.MODELS, "mixtral", ("mixtral", MIXTRAL | {"num_key_value_heads": 2}))
    families.save("mixtral", fused=fused)
    families.check("mixtral")
