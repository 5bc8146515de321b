"""Multi-head latent attention (MLA) in its absorbed form.

DeepSeek's attention expands a token's latent `c` into each head's key `[U_k c, k_rope]` and value `U_v c`, where `U_k`
and `U_v` are that head's rows of `kv_b_proj`. Applying `U_k` to the query and `U_v` to the result instead gives the
same attention over one KV head, whose key is `[c, k_rope]` and whose value is `c`. Only that key is cached.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...nn import QuantizedLinear
from ..checksum import checksum
from ..unsupported import decline_any


def is_latent(module: nn.Module) -> bool:
    return "kv_b_proj" in module._modules and hasattr(module, "expand_kv")


def keep_latent(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    """This replaces a module's `expand_kv`, so that its attention function gets the absorbed form's key and value."""
    return torch.cat([latent, rotary_key], dim=-1), latent


class Absorption:
    """One module's `U_k` and `U_v`, kept from call to call.

    `U_k` is applied along the outputs of `kv_b_proj`, which no quantized GEMM does. So a quantized weight is held
    dequantized as well, at an address that recorded steps can rely on.
    """

    def __init__(self) -> None:
        self._dequantized: Tensor | None = None
        self._checksum: Tensor | None = None

    def follow(self, attention: Any, dtype: torch.dtype) -> None:
        """Dequantize the module's weight again if its values have changed."""
        layer = attention.kv_b_proj
        is_known = type(layer) is nn.Linear or isinstance(layer, QuantizedLinear)
        decline_any({"a kv_b_proj that cannot be absorbed": not is_known or layer.bias is not None})
        if not isinstance(layer, QuantizedLinear):
            return
        current = checksum(layer.buffers())
        if self._dequantized is None:
            self._dequantized = current.new_empty(layer.out_features, layer.in_features, dtype=dtype)
        if self._checksum is None or not torch.equal(current, self._checksum):
            self._dequantized.copy_(layer.dequantize())
        self._checksum = current

    def attend(self, attention: Any, query: Tensor, over_latents: Callable[[Tensor], Tensor]) -> Tensor:
        """From the module's query, [tokens, H, D], to its heads' results, [tokens, H, Dv]."""
        weight = attention.kv_b_proj.weight if self._dequantized is None else self._dequantized
        width = attention.qk_nope_head_dim
        up_key, up_value = weight.unflatten(0, (query.shape[1], -1)).tensor_split([width], dim=1)
        absorbed = torch.cat([_by_head(query[..., :width], up_key), query[..., width:]], dim=-1)
        return _by_head(over_latents(absorbed), up_value.mT)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply [tokens, H, K] by each head's own matrix, [H, K, N]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
