"""What a quantization_config says of a linear module, by the rules of transformers and vLLM."""

import re


def _matches(name, target):
    return re.match(target[3:], name) if target.startswith("re:") else name == target


def claim(config, name):
    """The module's group, or None if it is in floats. A name wins over the class, and vLLM's older releases
    try the class before the members of a fused module."""
    if any(_matches(name, target) for target in config["ignore"]):
        return None
    groups = config["config_groups"].values()
    named = [group for group in groups if any(_matches(name, target) for target in group["targets"])]
    (group,) = named or [group for group in groups if "Linear" in group["targets"]]
    return group


def claimed_scheme(config, name):
    """Such as int4, float8 or none."""
    group = claim(config, name)
    return f"{group['weights']['type']}{group['weights']['num_bits']}" if group else "none"
