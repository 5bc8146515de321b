"""A parser for each library's quantization settings.

To read another checkpoint format:

1. Add a module here with a `Parser` that gives each layer's `LayerScheme`, and a row in `PARSERS`.
2. If its tensors are named or packed in a new way, add a function to `checkpoints/` that reads them, and a row in
   `checkpoints.READERS` under the scheme's `layout`.
3. Add a row to `FORMATS` in tests/packers.py, which runs the shared tests on it.
"""

from collections.abc import Callable

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from .auto_round import AutoRoundParser
from .awq import AWQParser
from .base import Parser
from .compressed_tensors import CompressedTensorsParser
from .fbgemm import FBGEMMParser
from .fp8 import FP8Parser
from .gptq import GPTQParser
from .modelopt import ModelOptParser
from .mxfp4 import MXFP4Parser
from .values import check_consistent, get_str, refuse_transforms

__all__ = ["PARSERS", "Parser", "parse"]

PARSERS: dict[str, Callable[[JsonObject], Parser]] = {
    "awq": AWQParser,
    "gptq": GPTQParser,
    "compressed-tensors": CompressedTensorsParser,
    "fp8": FP8Parser,
    "fbgemm_fp8": FBGEMMParser,
    "modelopt": ModelOptParser,
    "auto-round": AutoRoundParser,
    "mxfp4": MXFP4Parser,
}
"""The parser of each `quant_method`."""

_METHOD_ALIASES = {"compressed_tensors": "compressed-tensors"}
_METHOD_ALIASES |= dict.fromkeys(["modelopt_fp8", "modelopt_fp4", "modelopt_mixed"], "modelopt")


def parse(inline: JsonObject, separate: JsonObject) -> Parser | None:
    """Merge the settings in config.json (`inline`) over those in a separate file. Return None if there are none."""
    inline, separate = _flatten(inline), _flatten(separate)
    keys = separate | {name: value for name, value in inline.items() if value is not None}
    if not keys:
        return None
    require_supported("quant_method", method := _quant_method(keys, bool(separate)), list(PARSERS))
    # These settings change no tensor's shape, so taking the wrong one of two would go unnoticed.
    if method in ("gptq", "awq"):
        check_consistent(("checkpoint_format", "format"), inline, separate)
    for name in ("quant_algo", "weight_scale_semantics"):
        check_consistent([name], inline, separate)
    if method != "fp8":
        semantics = get_str(keys, "weight_scale_semantics", default="multiplier")
        require_supported("weight_scale_semantics", semantics, ["multiplier"])
    refuse_transforms(keys)
    return PARSERS[method](keys)


def _flatten(keys: JsonObject) -> JsonObject:
    """ModelOpt nests its settings under the key "quantization"."""
    return keys | keys["quantization"] if isinstance(keys.get("quantization"), dict) else keys


def _quant_method(keys: JsonObject, has_separate_file: bool) -> str:
    """The separate files of AutoAWQ, AutoGPTQ and ModelOpt may not name the method, so their keys imply it."""
    if "quant_algo" in keys:
        implied = "modelopt"
    elif "config_groups" in keys:
        implied = "compressed-tensors"
    elif "zero_point" in keys or "version" in keys:
        implied = "awq"
    else:
        implied = "gptq" if has_separate_file else "unnamed"
    method = get_str(keys, "quant_method", "method", default=implied)
    return _METHOD_ALIASES.get(method, method)
