"""The description of a model family."""

from dataclasses import dataclass

from .forward.fused_pass import FusedPass


@dataclass(frozen=True)
class ShardingPlan:
    """How tensor parallelism splits the linear layers, by the ends of their names. The others are column-parallel.

    A plan has to be verified for each family, because the layers' names do not show whether it fits. Nothing between a
    column-parallel layer and the next row-parallel one may mix heads, or channels of the MLP.
    """

    row_parallel: tuple[str, ...]
    """These layers are split by inputs, and an all-reduce adds up their results."""
    kv_projections: tuple[str, ...]
    """These layers are split by KV heads. With fewer KV heads than ranks, neighbouring ranks hold the same one."""
    replicated: tuple[str, ...] = ()
    """Every rank holds these layers whole, as it does a router."""
    by_head: tuple[str, ...] = ()
    """The attention's own parameters that have a value for each head, and are split with the heads."""
    experts: tuple[str, ...] = ()
    """These modules hold experts. They are split by width or by expert, and an all-reduce adds up their results."""


@dataclass(frozen=True)
class Family:
    model_type: str
    """The `model_type` of the family's `transformers` config."""
    in_token_loop: bool = True
    """Whether our token loop serves it, which needs attention to be the model's only memory of earlier tokens.

    Any other model would give wrong text with no error, and nothing in `transformers` tells the two kinds apart. A test
    compares the logits of each such family with those of `model.generate`.
    """
    fused_pass: type[FusedPass] | None = None
    """Without one, the token loop runs the forward pass that `transformers` defines."""
    sharding: ShardingPlan | None = None
    """Without one, `hf.load` refuses a mesh."""
