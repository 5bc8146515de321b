"""Opens pickles that name a class or a function by the path that it had in an earlier release.

`pickle` imports a recorded module, and `infiniops` before it, so the old paths are registered when that is imported.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from .formats.w4 import W4Weight

# Each old module's new one, and the old and new names of what pickles record in it.
_MOVED = {
    "infiniops.w4_weight": ("infiniops.formats.w4", {"W4Weight": "W4Weight"}),
    "infiniops.nn.convert": (
        "infiniops.quantization.convert",
        {"quantize_": "quantize_", "_refuse_to_save": "_refuse_to_save"},
    ),
    "infiniops.nn.summed": (
        "infiniops.nn.parallel.row_parallel",
        {f"SummedLinear{kind}": f"RowParallelLinear{kind}" for kind in ("", "W8A8", "FP8", "W4")},
    ),
    "infiniops.hf.sharding": ("infiniops.models.sharding", {"refuse_to_save": "refuse_to_save"}),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        module, names = _MOVED[self.__name__]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(module), names[name])


sys.modules.update({name: _MovedModule(name) for name in _MOVED})
# `torch.load(weights_only=True)` looks a class up by its recorded path, which a user's `safe_globals` no longer has.
torch.serialization.add_safe_globals([(W4Weight, "infiniops.w4_weight.W4Weight")])
