"""Opens pickles that name a class or a function by the path that it had in an earlier release.

`pickle` imports a recorded module, and `infiniops` before it, so the old paths are registered when that is imported.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch

from .formats.w4 import W4Weight

# For each old module, where the names that pickles record in it are now.
_MOVED = {
    "infiniops.w4_weight": {"W4Weight": "infiniops.formats.w4:W4Weight"},
    "infiniops.nn.convert": {
        "quantize_": "infiniops:quantize_",
        "_refuse_to_save": "infiniops.quantization.save_refusal:refuse_to_save",
    },
    "infiniops.nn.summed": {
        f"SummedLinear{kind}": f"infiniops.nn.parallel.row_parallel:RowParallelLinear{kind}"
        for kind in ("", "W8A8", "FP8", "W4")
    },
    "infiniops.hf.sharding": {"refuse_to_save": "infiniops.models.sharding:refuse_to_save"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(_MOVED[self.__name__][name])


sys.modules.update({name: _MovedModule(name) for name in _MOVED})
# `torch.load(weights_only=True)` looks a class up by its recorded path, which a user's `safe_globals` no longer has.
torch.serialization.add_safe_globals([(W4Weight, "infiniops.w4_weight.W4Weight")])
