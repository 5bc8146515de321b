"""The table of schemes. A row here makes a format known to configs, `quantize_weight`, `linear` and the layers."""

from ..backend import QuantizedWeight
from .eight_bit import FP8BlockWeight, FP8Weight, Int8Weight
from .w4 import W4A8Weight, W4Weight

FORMATS: dict[str, type[QuantizedWeight]] = {
    "w8a8": Int8Weight,
    "fp8": FP8Weight,
    "fp8_block": FP8BlockWeight,
    "w4a16": W4Weight,
    "w4a8": W4A8Weight,
}
