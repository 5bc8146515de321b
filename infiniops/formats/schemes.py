"""The table of schemes. A row here makes a format known to configs, `quantize_weight`, `linear` and the layers."""

import torch

from ..backend import QuantizedWeight
from ..utils.checks import FP8
from .eight_bit import FP8BlockWeight, FP8Weight, Int8Weight
from .fp4 import MXFP4Weight, NVFP4Weight
from .integer import IntegerWeight
from .w4 import W4A8Weight, W4Weight
from .w8 import FP8A16Weight, W8Weight

FORMATS: dict[str, type[QuantizedWeight]] = {
    "w8a8": Int8Weight,
    "fp8": FP8Weight,
    "fp8_block": FP8BlockWeight,
    "w4a16": W4Weight,
    "w4a8": W4A8Weight,
    "w8a16": W8Weight,
    "fp8a16": FP8A16Weight,
    "mxfp4": MXFP4Weight,
    "nvfp4": NVFP4Weight,
}

INTEGER_FORMATS = {scheme: kind for scheme, kind in FORMATS.items() if issubclass(kind, IntegerWeight)}
"""The schemes that have groups of any size, and zero points."""

QUANTIZED_ACTIVATIONS = {
    "w8a8": (torch.int8, False),
    "w4a8": (torch.int8, False),
    "fp8": (FP8, False),
    "fp8_block": (FP8, True),
}
"""The activations' dtype, and whether they have block scales. Any other scheme leaves them in floating point."""
