"""The weight protocol: what every weight format provides, and all that the rest of the library knows of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, Self, TypeVar, get_origin, get_type_hints

import torch
from torch import Tensor

from ..device import DeviceLike, describe_device, resolve_device
from ..utils.checks import ACTIVATIONS, FLOATS, Checks
from ..utils.slices import own, slice_of_rank
from ..utils.weight_checks import EXPERTS, MATRIX, check_float_weight, check_group_size

PLAIN = "plain"
"""The layout that a format defines, which every backend reads and every file holds."""

_CHUNK = 2**24
"""How many weights are quantized at once, as each takes several float32 temporaries."""
_Weight = TypeVar("_Weight", bound="QuantizedWeight")


class QuantizedWeight(ABC):
    """A quantized weight [N, K], or a stack [E, N, K] of experts' weights. `quantize_weight` makes one.

    Each scheme has one subclass, its format. A format is a frozen dataclass whose fields are its contiguous tensors,
    `shape`, and any integer settings such as `group_size`. It implements `_quantize`, `_dequantize` and `_slice` for
    one matrix in the plain layout. This class adds the argument checks and the experts: in a stack, every tensor has a
    leading dimension E.
    """

    MOST_TENSORS: ClassVar[int] = 4
    """The number of a weight's tensors that an operator's schema has room for."""

    scheme: ClassVar[str]
    block: ClassVar[tuple[int, int]] = (1, 1)
    """The outputs and inputs that share a scale and cannot be regrouped. A shard must respect their edges."""
    shared_fields: ClassVar[tuple[str, ...]] = ()
    """The tensors that serve all outputs alike. The first dimension of any other runs over the outputs."""
    tensor_fields: ClassVar[tuple[str, ...]]
    setting_fields: ClassVar[tuple[str, ...]]
    """The names of the tensor fields and of the integer fields, which are found from the format's annotations."""

    shape: tuple[int, ...]
    layout: str = PLAIN

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hints = {name: hint for name, hint in get_type_hints(cls).items() if get_origin(hint) is not ClassVar}
        cls.tensor_fields = tuple(name for name, hint in hints.items() if hint in (Tensor, Tensor | None))
        cls.setting_fields = tuple(name for name, hint in hints.items() if hint in (int, bool))
        others = hints.keys() - {*cls.tensor_fields, *cls.setting_fields, "shape", "layout"}
        if others or len(cls.tensor_fields) > cls.MOST_TENSORS:
            raise TypeError(
                f"{cls.__name__}: besides shape and layout, a format's fields must be integers and at most "
                f"{cls.MOST_TENSORS} tensors, got {', '.join(sorted(others) or cls.tensor_fields)}"
            )
        # `multiprocessing` shares a tensor by a file descriptor, which a plain copy would close before it is used.
        ForkingPickler.register(cls, cls._reduce_as_it_is)

    # What a format implements.

    @classmethod
    @abstractmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        """Round a finite float matrix to nearest. A format takes only the settings that it has a use for."""

    @abstractmethod
    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        """The matrix, computed in `dtype`, which is float32 or float64."""

    @abstractmethod
    def _slice(self, dim: int, part: slice) -> Self:
        """Some outputs (`dim` 0) or inputs (`dim` 1), with every value unchanged. Its tensors may be views."""

    @classmethod
    def _quantize_matrix(cls, matrix: Tensor, group_size: int, symmetric: bool, device: torch.device | None) -> Self:
        """Quantize a chunk of rows at a time. A format with a scale for the whole matrix must find that first."""
        return cls.concat([cls._quantize(chunk, group_size, symmetric) for chunk in cls._chunks(matrix, device)])

    @classmethod
    def _chunks(cls, matrix: Tensor, device: torch.device | None) -> Iterable[Tensor]:
        rows = cls.block[0] * max(1, _CHUNK // (cls.block[0] * (matrix.shape[1] or 1)))
        return (chunk.to(device) for chunk in matrix.split(rows))

    # Making a weight.

    @classmethod
    def from_fields(
        cls, shape: tuple[int, ...], layout: str, tensors: Sequence[Tensor | None], settings: Sequence[int]
    ) -> Self:
        """Put together, with no check, a weight that was taken apart by `tensor_fields` and `setting_fields`."""
        names = (*cls.tensor_fields, *cls.setting_fields, "shape")
        fields: dict[str, Any] = dict(zip(names, (*tensors, *settings, shape), strict=True))
        if layout != PLAIN:
            fields["layout"] = layout
        return cls(**fields)

    @classmethod
    def quantize(cls, weight: Tensor, group_size: int = 128, symmetric: bool = False) -> Self:
        """Round a float [N, K] or [E, N, K] weight to nearest."""
        check = Checks(f"{cls.__name__}.quantize")
        if not hasattr(cls, "scheme"):
            raise TypeError(f"{check.operator}: this class has no scheme; call quantize_weight(weight, scheme)")
        check_float_weight(check.operator, weight, MATRIX, EXPERTS)
        check_group_size(check.operator, group_size)
        if symmetric not in (False, True):
            raise TypeError(check.wrong("symmetric", "True or False", repr(symmetric)))
        return cls.quantize_checked(weight, group_size, symmetric)

    @classmethod
    def quantize_checked(
        cls, weight: Tensor, group_size: int = 128, symmetric: bool = False, device: torch.device | None = None
    ) -> Self:
        """As `quantize`, for checked arguments. The float weight goes to `device` a chunk at a time."""
        weight = weight.detach()
        if weight.ndim == 2:
            return cls._quantize_matrix(weight, group_size, symmetric, device)
        matrices = weight if len(weight) else [weight.new_zeros(weight.shape[1:])]
        return cls._stack((cls._quantize_matrix(each, group_size, symmetric, device) for each in matrices), len(weight))

    @classmethod
    def concat(cls, weights: Sequence[Self]) -> Self:
        """The plain weight whose outputs are those of `weights` in turn, with every value unchanged."""
        plain = _alike("concat", weights)
        first, dim = plain[0], len(plain[0].shape) - 2
        if len({each.shape[:-2] + each.shape[-1:] for each in plain}) > 1:
            raise ValueError(f"concat: weights must differ only in N, got the shapes {[each.shape for each in plain]}")
        if any(each.shape[-2] % first.block[0] for each in plain[:-1]):
            raise ValueError(f"concat: all weights but the last must have a multiple of {first.block[0]} outputs")
        tensors = {}
        for name, tensor in first.tensors.items():
            parts = [getattr(each, name) for each in plain]
            if name not in first.shared_fields:
                tensors[name] = torch.cat(parts, dim).contiguous()
            elif all(part.shape == tensor.shape if part.is_meta else torch.equal(part, tensor) for part in parts):
                tensors[name] = own(tensor)
            else:
                raise ValueError(f"concat: weights must have the same {name}")
        shape = (*first.shape[:-2], sum(each.shape[-2] for each in plain), first.shape[-1])
        return first._with(shape=shape, **tensors)

    @classmethod
    def stack(cls, weights: Sequence[Self]) -> Self:
        """The plain [E, N, K] weight whose experts are these [N, K] weights."""
        plain = _alike("stack", weights)
        if len(plain[0].shape) != 2:
            raise ValueError(Checks("stack").wrong("weights", "of shape [N, K]", list(plain[0].shape)))
        return cls._stack(plain, len(plain))

    @classmethod
    def _stack(cls, matrices: Iterable[Self], count: int) -> Self:
        """Copy each matrix as it comes, so that only one exists outside the stack. The first gives the shapes."""
        for index, matrix in enumerate(matrices):
            sizes = matrix.shape, matrix.settings, {name: each.shape for name, each in matrix.tensors.items()}
            if index == 0:
                stack, expected = matrix.map_tensors(lambda each: each.new_empty(count, *each.shape)), sizes
            if sizes != expected:
                raise ValueError(f"the experts of one weight must be stored alike, got {expected} and {sizes}")
            for name, tensor in matrix.tensors.items():
                getattr(stack, name)[index : index + 1] = tensor
        return stack._with(shape=(count, *expected[0]))

    # Looking at one.

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors by field name, without the optional ones that it lacks."""
        return {name: tensor for name in self.tensor_fields if (tensor := getattr(self, name)) is not None}

    @property
    def settings(self) -> dict[str, int]:
        """Its integer fields by name."""
        return {name: getattr(self, name) for name in self.setting_fields}

    @property
    def device(self) -> torch.device:
        first: Tensor = getattr(self, self.tensor_fields[0])
        return first.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def stored(self) -> Self:
        """The weight that layouts and kernels see. It differs where a format reorders or pads its inputs."""
        return self

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight in floating point, of its `shape`."""
        Checks(f"{type(self).__name__}.dequantize").dtype("dtype", dtype, FLOATS)
        if len(self.shape) == 2:
            return self.unpack()._dequantize(torch.promote_types(dtype, torch.float32)).to(dtype)
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        for index in range(self.shape[0]):
            result[index] = self.expert(index).dequantize(dtype)
        return result

    # Deriving another.

    def expert(self, index: int) -> Self:
        """One expert's [N, K] weight, as a view of the stack in the same layout."""
        check = Checks(f"{type(self).__name__}.expert")
        if len(self.shape) != 3:
            raise ValueError(check.wrong("the weight", "of shape [E, N, K]", list(self.shape)))
        if not 0 <= (index := check.integer("index", index)) < self.shape[0]:
            raise IndexError(check.wrong("index", f"from 0 to {self.shape[0] - 1}", index))
        return self.map_tensors(lambda tensor: tensor[index])._with(shape=self.shape[1:])

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        """A plain copy of one of `world_size` equal slices, with every value unchanged.

        `dim` 0 splits the outputs and `dim` 1 the inputs. In a stack, each expert is split.
        """
        part = slice_of_rank(f"{type(self).__name__}.shard", self.shape, dim, rank, world_size, self.block)
        return self._map_matrices(lambda matrix: matrix.unpack()._slice(dim, part).map_tensors(own))

    def to(self, device: DeviceLike) -> Self:
        """The same weight on `device`. It becomes plain, unless that is the same hardware."""
        device = resolve_device(device)
        weight = self if describe_device(device) == describe_device(self.device) else self.unpack()
        return weight.map_tensors(lambda tensor: tensor.to(device))

    def prepack(self, scale_dtype: torch.dtype = torch.float32) -> Self:
        """The same weight in the layout that is fastest on its device, or for the forced backend.

        Where that layout allows, an integer weight holds its scales in `scale_dtype`. Other formats keep their own.
        """
        Checks(f"{type(self).__name__}.prepack").dtype("scale_dtype", scale_dtype, ACTIVATIONS)
        return self._prepack(scale_dtype)

    def _prepack(self, scale_dtype: torch.dtype) -> Self:
        return self

    def unpack(self) -> Self:
        """The same weight in the plain layout."""
        return self.repack(PLAIN)

    def repack(self, layout: str) -> Self:
        """The same weight in a named layout. Only a `PackableWeight` has any but the plain one."""
        if layout != PLAIN:
            raise ValueError(f"a {self.scheme} weight has only the layout {PLAIN!r}, got {layout!r}")
        return self

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self._with(**{name: change(tensor) for name, tensor in self.tensors.items()})

    def _map_matrices(self, change: Callable[[Self], Self]) -> Self:
        """Apply `change` to the matrix, or to each expert of a stack."""
        if len(self.shape) == 2:
            return change(self)
        experts: Iterable[Self] = map(self.expert, range(self.shape[0]))
        if not self.shape[0]:  # A matrix of zeros shows what shapes the result has.
            experts = [self.map_tensors(lambda each: each.new_zeros(each.shape[1:]))._with(shape=self.shape[1:])]
        return self._stack(map(change, experts), self.shape[0])

    def _with(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]

    # Copies and pickles.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.map_tensors(Tensor.clone)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles are plain, so that they open on any device and in any later version.

        A view, such as one expert of a stack, is copied, because PyTorch would write its whole storage.
        """
        plain = self.unpack()
        compact = plain.map_tensors(lambda each: each if each.nbytes == each.untyped_storage().nbytes() else own(each))
        return compact._reduce_as_it_is()

    def _reduce_as_it_is(self) -> tuple[Any, ...]:
        """The constructor's arguments. PyTorch cannot unpickle an fp8 tensor, so one travels as bytes and a dtype."""
        dtypes = {name: tensor.dtype for name, tensor in self.tensors.items() if is_fp8(tensor)}
        fields = vars(self) | {name: getattr(self, name).view(torch.uint8) for name in dtypes}
        return type(self), tuple(fields.values()), dtypes or None

    def __setstate__(self, dtypes: dict[str, torch.dtype]) -> None:
        vars(self).update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _alike(caller: str, weights: Sequence[_Weight]) -> list[_Weight]:
    """The weights in the plain layout, once it is checked that they differ only in their sizes and values."""
    check = Checks(caller)
    if not isinstance(weights, Sequence):
        raise TypeError(check.wrong("weights", "a list of QuantizedWeights", type(weights).__name__))
    for each in weights:
        if not isinstance(each, QuantizedWeight):
            raise TypeError(check.wrong("weights", "a list of QuantizedWeights", f"one with a {type(each).__name__}"))
    if not weights:
        raise ValueError(check.wrong("weights", "one weight or more", "none"))
    first, *others = ((each.scheme, each.settings, list(each.tensors), str(each.device)) for each in weights)
    for other in others:
        if other != first:
            raise ValueError(check.wrong("weights", "alike in scheme, settings, tensors and device", (first, other)))
    return [each.unpack() for each in weights]
