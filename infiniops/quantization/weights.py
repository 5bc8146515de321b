"""Quantizing one weight."""

from torch import Tensor

from ..backend import QuantizedWeight
from ..config import ConfigLike, QuantizationConfig
from ..formats.schemes import FORMATS
from ..utils.weight_checks import EXPERTS, MATRIX, check_float_weight


def quantize_weight(float_weight: Tensor, config: ConfigLike) -> QuantizedWeight:
    """Round a weight to nearest, on its device and a chunk at a time. The result is plain: `prepack()` it for speed.

    Args:
        float_weight: [N, K], or [E, N, K] for experts.
        config: a `QuantizationConfig`, a preset's name or a file. A lone weight has no name for `ignore` or `overrides`
            to match, so the config's own `scheme`, `group_size` and `symmetric` apply.
    """
    config = QuantizationConfig.load(config)
    check_float_weight("quantize_weight", float_weight, MATRIX, EXPERTS, name="float_weight")
    return FORMATS[config.scheme].quantize_checked(float_weight, config.group_size, config.symmetric)
