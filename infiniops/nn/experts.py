"""The quantized experts of a mixture-of-experts layer."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..backend import QuantizedWeight
from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..formats.integer.act_order import is_order
from ..formats.schemes import FORMATS
from ..ops.moe import GATINGS, check_expert_shapes, check_experts, moe
from ..utils.checks import FLOATS, Checks
from ..utils.slices import check_rank, own, sizes_that_work
from ..utils.weight_checks import EXPERTS, check_float_weight
from .expert_shards import Split, Stacks
from .quantized_module import QuantizedModule
from .stored_settings import Settings
from .weight_module import WeightModule


class ExpertStack(WeightModule):
    """One projection of every expert: an [E, N, K] `quantized_weight`, and a `bias` [E, N] or None."""

    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        """Hold a weight and a bias as they are, with no copy."""
        super().__init__()
        self.scheme = weight.scheme
        self.num_experts, self.out_features, self.in_features = weight.shape
        self._hold(weight)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))

    def extra_repr(self) -> str:
        settings = self.quantized_weight.settings | {"bias": self.bias is not None, "layout": self._layout()}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def _weight_shape(self) -> tuple[int, ...]:
        return self.num_experts, self.out_features, self.in_features

    def _settings(self) -> Settings:
        activation: Settings = {"activation": self.scheme == "w4a8"} if self.scheme in ("w4a16", "w4a8") else {}
        return {"in_features": self.in_features, **self.quantized_weight.settings, **activation}

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        order = state_dict.get(prefix + "weight_order")
        if (fault := super()._prepare_state(state_dict, prefix)) or not isinstance(order, Tensor) or order.is_meta:
            return fault
        whole = all(is_order(each, self.in_features) for each in order)
        return None if whole else f"{prefix}weight_order must hold each of the {self.in_features} inputs once"


class Experts(QuantizedModule):
    """The gated MLPs of a mixture of experts, called as `experts(hidden, expert_ids, expert_weights)`. See `moe`.

    A new one holds zeros: fill it with `load_state_dict`, or build one with `from_float` or `from_weights`. Its two
    weights are held once, prepacked, by the submodules `gate_up` and `down`. The state of each is a `QuantizedLinear`'s
    with a leading E, and `setting_gating` records the gating.
    """

    gate_up: ExpertStack
    down: ExpertStack
    first_expert = 0
    """The id that selects its first expert, which is 0 except in a shard by expert."""
    padding = 0
    """The zeros that end the intermediate dimension of both weights, so that no block scale spans gate and up."""

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        config: ConfigLike | None = None,
        *,
        bias: bool = False,
        gating: str = "silu",
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check, config = Checks("Experts"), WeightModule._load_config("Experts", config)
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        for name, size in sizes.items():
            if check.integer(name, size) < 0:
                raise ValueError(check.wrong(name, "0 or more", size))
        shapes = (2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)
        gate_up, down = (_zeros(num_experts, shape, config, device) for shape in shapes)
        biases = [torch.zeros(num_experts, n, device=device, dtype=dtype) if bias else None for n, _ in shapes]
        self._set_up(check, gate_up, down, biases[0], biases[1], gating, copy=False)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        config: ConfigLike | None = None,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gating: str = "silu",
        device: DeviceLike | None = None,
    ) -> Self:
        """Quantize [E, 2I, H] and [E, H, I] by rounding, an expert at a time, on `device` or else where they are."""
        check = Checks(f"{cls.__name__}.from_float")
        config = WeightModule._load_config(check.operator, config)
        check_float_weight(check.operator, gate_up, EXPERTS, name="gate_up")
        check_float_weight(check.operator, down, EXPERTS, name="down")
        check_expert_shapes(check, gate_up.shape, down.shape)
        device = None if device is None else resolve_device(device)
        first, second = (
            FORMATS[config.scheme].quantize_checked(each, config.group_size, config.symmetric, device).prepack()
            for each in (gate_up, down)
        )
        biases = [each.to(device) if isinstance(each, Tensor) else each for each in (gate_up_bias, down_bias)]
        return cls.__new__(cls)._set_up(check, first, second, biases[0], biases[1], gating, copy=False)

    @classmethod
    def from_weights(
        cls,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gating: str = "silu",
    ) -> Self:
        """A layer with its own copies of ready weights [E, 2I, H] and [E, H, I] and of the biases, on their device."""
        check = Checks(f"{cls.__name__}.from_weights")
        return cls.__new__(cls)._set_up(check, gate_up, down, gate_up_bias, down_bias, gating, copy=True)

    @classmethod
    def from_projections(
        cls,
        gates: Sequence[Tensor] | Tensor,
        ups: Sequence[Tensor] | Tensor,
        downs: Sequence[Tensor] | Tensor,
        config: QuantizationConfig,
        *,
        device: DeviceLike | None = None,
        **options: Any,
    ) -> Self:
        """Quantize checked float matrices, which may be views or memory-mapped. `options` are `from_matrices`'."""
        kind, device = FORMATS[config.scheme], downs[0].device if device is None else resolve_device(device)
        padding = -len(gates[0]) % kind.block[0]

        def quantize(*parts: Tensor, pads: tuple[int, ...]) -> QuantizedWeight:
            padded = [pad(part, pads) if padding else part for part in parts]
            matrix = torch.cat(padded) if len(parts) > 1 else padded[0]
            return kind.quantize_checked(matrix, config.group_size, config.symmetric, device)

        return cls.from_matrices(
            len(downs),
            lambda index: quantize(gates[index], ups[index], pads=(0, 0, 0, padding)),
            lambda index: quantize(downs[index], pads=(0, padding)),
            padding=padding,
            **options,
        )

    @classmethod
    def from_matrices(
        cls,
        num_experts: int,
        gate_up: Callable[[int], QuantizedWeight],
        down: Callable[[int], QuantizedWeight],
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gating: str = "silu",
        padding: int = 0,
    ) -> Self:
        """Stack each expert's plain matrices as they are made. They hold the `padding`, and the biases do not."""
        first, second = (QuantizedWeight._stack(map(make, range(num_experts)), num_experts) for make in (gate_up, down))
        if gate_up_bias is not None:
            gate_up_bias = pad(gate_up_bias.unflatten(1, (2, -1)), (0, padding)).flatten(1).to(first.device)
        down_bias = None if down_bias is None else down_bias.to(first.device)
        first, check = first.prepack(), Checks(f"{cls.__name__}.from_matrices")
        layer = cls.__new__(cls)._set_up(check, first, second, gate_up_bias, down_bias, gating, copy=False)
        layer.padding = padding
        return layer

    def forward(self, hidden: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        gate_up, down = self.gate_up, self.down
        if self.first_expert:
            expert_ids = expert_ids - self.first_expert
        operands = hidden, gate_up.quantized_weight, down.quantized_weight, expert_ids, expert_weights
        return moe(*operands, gate_up_bias=gate_up.bias, down_bias=down.bias, gating=self.gating)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """The weights in float32: `gate_up` [E, 2I, H] and `down` [E, H, I]."""
        gate_up, down, size = self.gate_up.dequantize(), self.down.dequantize(), self.intermediate_size
        if self.padding:
            return gate_up.unflatten(1, (2, -1))[:, :, :size].flatten(1, 2), down[..., :size].contiguous()
        return gate_up, down

    def shard(self, rank: int, world_size: int, *, expert_parallel: bool = False) -> Self:
        """A layer with its own copy of one rank's part, in which no weight changes.

        Every shard takes the whole layer's arguments, and their results add up to its result. A shard has a slice of
        each expert's intermediate width, and only rank 0 has `down_bias`. With `expert_parallel` it has whole experts,
        and skips the ids of the others. Sizes need not divide evenly.
        """
        check = Checks(f"{type(self).__name__}.shard")
        check_rank(check, rank, world_size)
        if not isinstance(expert_parallel, bool):
            raise TypeError(check.wrong("expert_parallel", "True or False", repr(expert_parallel)))
        stacks = Stacks(self.gate_up.quantized_weight, self.down.quantized_weight, self.gate_up.bias, self.down.bias)
        split = Split(self.num_experts, self.down.in_features, stacks.down.block, expert_parallel or world_size == 1)
        if obstacle := split.obstacle(world_size):
            raise ValueError(
                f"{check.operator}: the layer cannot be cut into {world_size} parts, as it has {obstacle}; "
                + sizes_that_work(lambda size: not split.obstacle(size))
            )
        shard, first = type(self).__new__(type(self)), self.first_expert
        if split.expert_parallel:
            part = split.part(rank, world_size)
            stacks, first = stacks.take_experts(part), first + part.start
        else:
            stacks = stacks.in_stored_order()
            stacks = stacks.take_width(split._replace(intermediate=stacks.down.shape[2]).part(rank, world_size))
        shard._set_up(check, *stacks, self.gating, copy=split.expert_parallel)
        shard.first_expert = first
        shard.padding = self.padding if split.expert_parallel or rank == world_size - 1 else 0
        return shard.train(self.training)

    @property
    def scheme(self) -> str:
        return self.down.scheme

    @property
    def num_experts(self) -> int:
        return self.down.num_experts

    @property
    def hidden_size(self) -> int:
        return self.down.out_features

    @property
    def intermediate_size(self) -> int:
        return self.down.in_features - self.padding

    def extra_repr(self) -> str:
        names = ["num_experts", "hidden_size", "intermediate_size", "scheme", "gating"]
        names += ["first_expert"] * bool(self.first_expert)
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _set_up(
        self,
        check: Checks,
        gate_up: QuantizedWeight,
        down: QuantizedWeight,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        gating: str,
        copy: bool,
    ) -> Self:
        check_experts(check, gate_up, down, gating)
        nn.Module.__init__(self)
        self.gating = gating
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            if bias is not None:
                check.tensor(f"{name}_bias", bias, FLOATS, weight.shape[:2])
            packed = weight.prepack()
            held = packed.map_tensors(own) if copy and packed is weight else packed  # Repacking a stack copies it.
            self.add_module(name, ExpertStack(held, None if bias is None else own(bias)))
        return self

    def _settings(self) -> Settings:
        shard: Settings = {"first_expert": self.first_expert} if self.first_expert else {}
        return {"gating": GATINGS.index(self.gating), **shard}

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """A load that is not strict would pass over float experts."""
        if prefix + "down_proj" in state_dict:
            return (
                f"{prefix}down_proj: the state has experts in floating point, and the model's are quantized; keep them "
                'in floating point with ignore=["lm_head", "experts"] in the config'
            )
        return super()._prepare_state(state_dict, prefix)


def _zeros(
    experts: int, shape: tuple[int, int], config: QuantizationConfig, device: DeviceLike | None
) -> QuantizedWeight:
    """A stack of zeros. Quantizing one matrix on the meta device gives the shapes of its tensors."""
    like = FORMATS[config.scheme].quantize(torch.empty(1, *shape, device="meta"), config.group_size, config.symmetric)
    stack = like.map_tensors(lambda each: torch.zeros(experts, *each.shape[1:], dtype=each.dtype, device=device))
    return stack._with(shape=(experts, *shape))
