"""A format that the library has never seen works everywhere with its class and one row of the table."""

import copy
import pickle
from dataclasses import dataclass, replace
from importlib.util import module_from_spec

import pytest
import torch
import torch.distributed as dist
from runtime.test_discovery import install  # noqa: F401 (a fixture)
from support import FP8, relative_error
from torch import Tensor, nn
from torch.nn.functional import pad

import infiniops
from infiniops import QuantizationConfig, explain, linear, quantize_, quantize_weight
from infiniops.backend import PLAIN, TUNED, Implementation, Layout, Registry, scheme_options
from infiniops.conformance import check_case, make_case
from infiniops.formats.packable import PackableWeight
from infiniops.formats.schemes import FORMATS
from infiniops.nn import QuantizedLinear
from infiniops.nn.join import find_joined
from infiniops.nn.parallel.row_parallel import sum_over_
from infiniops.runtime import discovery, dispatch
from infiniops_backends.cpu import reference


@dataclass(frozen=True, eq=False)
class ToyWeight(PackableWeight):
    """`codes / levels * scale + offset`, with an fp8 scale for each 16 inputs and an optional offset for each row."""

    scheme = "toy"
    block = (1, 16)

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    shape: tuple[int, ...]
    levels: int
    layout: str = PLAIN

    @classmethod
    def _quantize(cls, matrix, group_size, symmetric):
        k, levels = matrix.shape[1], 31 if symmetric else 63
        offsets = None if symmetric else matrix.float().mean(dim=1)
        groups = pad(matrix if symmetric else matrix - offsets[:, None], (0, -k % 16)).unflatten(1, (-1, 16))
        scales = (1.1 * groups.abs().amax(dim=2)).clamp(min=2**-6).to(FP8)
        codes = (levels * groups / scales.float()[..., None]).round().flatten(1)[:, :k]
        return cls(codes.to(torch.int8), scales, offsets, tuple(matrix.shape), levels)

    def _dequantize(self, dtype):
        values = self.codes * self.scales.to(dtype).repeat_interleave(16, dim=1)[:, : self.shape[1]] / self.levels
        return values if self.offsets is None else values + self.offsets[:, None]

    def _slice(self, dim, part):
        if dim == 0:
            return replace(self.map_tensors(lambda each: each[part]), shape=(part.stop - part.start, self.shape[1]))
        codes, scales = self.codes[:, part], self.scales[:, part.start // 16 : (part.stop + 15) // 16]
        return replace(self, codes=codes, scales=scales, shape=tuple(codes.shape))


@pytest.fixture(autouse=True)
def _toy_row(monkeypatch):
    """The reference backend reads the table when it is imported, so its registry comes from a fresh import."""

    def forget_backends():
        discovery.load_backend.cache_clear()
        dispatch.choose.cache_clear()

    monkeypatch.setitem(FORMATS, "toy", ToyWeight)
    reference.__spec__.loader.exec_module(fresh := module_from_spec(reference.__spec__))
    monkeypatch.setattr(reference, "REGISTRY", fresh.REGISTRY)
    forget_backends()
    yield
    forget_backends()


def reverse_inputs(weight):
    return [
        tensor.view(torch.uint8).flip(1).view(tensor.dtype) if tensor.ndim == 2 else tensor
        for tensor in weight.tensors.values()
    ]


def toy_kernel(call, operands, out):
    assert operands.weight.layout == "reversed"
    result = operands.input @ operands.weight.dequantize().T
    out.copy_(result if operands.bias is None else result + operands.bias)


REVERSED = Layout("reversed", reverse_inputs, reverse_inputs, schemes=("toy",))
KERNEL = Implementation(toy_kernel, lambda call: TUNED, layouts=("reversed", PLAIN), options=scheme_options("toy"))


@pytest.fixture(params=[PLAIN, "reversed"])
def layout(request, install):  # noqa: F811
    """Runs a test on the reference alone, then with a backend that has a kernel and a layout for the format."""
    if request.param != PLAIN:
        install(Registry({"linear": KERNEL}, layouts=(REVERSED,)))
    return request.param


def mlp(config="toy"):
    return quantize_(nn.ModuleDict({name: nn.Linear(64, 48) for name in ("gate_proj", "up_proj")}), config)


def test_a_field_that_an_operator_could_not_carry_is_refused():
    with pytest.raises(TypeError, match="fields must be integers and at most 4 tensors, got rounding"):

        class Rounded(ToyWeight):
            rounding: str


@pytest.mark.parametrize("variant", ["default", "out"])
def test_the_generic_operator_passes_opcheck(variant, monkeypatch):
    allclose = torch.allclose  # With it opcheck looks for changed inputs, and it has no fp8 kernel.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    weight = quantize_weight(torch.randn(8, 40), "toy")
    arguments = (torch.randn(3, 40), torch.randn(8), "toy", 8, PLAIN, [weight.levels], *weight.tensors.values(), None)
    out = (torch.zeros(3, 8),) if variant == "out" else ()
    torch.library.opcheck(getattr(torch.ops.infiniops.linear, variant), (*arguments, *out))


def test_it_has_conformance_cases():
    seeds = [seed for seed in range(20, 60) if "scheme=toy" in make_case("linear", seed, "cpu").description]
    assert seeds
    for seed in seeds:
        check_case("linear", seed, "reference", "cpu")


def test_its_name_is_a_scheme_and_a_preset():
    assert QuantizationConfig.load("toy") == QuantizationConfig("toy")
    assert QuantizationConfig(overrides={"up_proj": "toy"}).for_layer("up_proj").scheme == "toy"


@pytest.mark.parametrize("symmetric", [False, True])
def test_quantize_weight_and_linear(layout, symmetric):
    original, x, bias = torch.randn(2, 48, 70), torch.randn(2, 3, 70), torch.randn(48)
    stack = quantize_weight(original, QuantizationConfig("toy", symmetric=symmetric)).prepack()
    assert (stack.scheme, stack.layout, stack.offsets is None) == ("toy", PLAIN, symmetric)  # Its `moe` reads no other.
    assert relative_error(stack.dequantize(), original) < 0.03
    weight, out = pickle.loads(pickle.dumps(stack.repack(layout))).expert(1).prepack(), torch.empty(2, 3, 48)
    expected = x @ stack.dequantize()[1].T + bias
    assert relative_error(linear(x, weight, bias), expected) < 1e-6
    assert linear(x, weight, bias, out) is out
    assert relative_error(out, expected) < 1e-6
    assert f"runs on {'reference' if layout == PLAIN else 'acme'}" in explain(linear, x, weight).splitlines()[0]
    with infiniops.use_backend("reference"):
        assert relative_error(linear(x, weight, bias), expected) < 1e-6


def test_a_backend_gets_only_the_schemes_that_it_claims(install):  # noqa: F811
    install(Registry({"linear": replace(KERNEL, options=scheme_options("other"))}, layouts=(REVERSED,)))
    weight = quantize_weight(torch.randn(8, 32), "toy")
    assert "acme: does not implement toy weights" in explain(linear, torch.ones(1, 32), weight)
    assert weight.prepack() is weight


def test_a_layout_packs_only_the_schemes_that_it_names(install):  # noqa: F811
    install(Registry({"linear": KERNEL}, layouts=(REVERSED,)))
    toy, four_bit = (quantize_weight(torch.randn(8, 32), scheme) for scheme in ("toy", "w4a16"))
    with infiniops.use_backend("acme"):
        assert (toy.prepack().layout, four_bit.prepack().layout) == ("reversed", PLAIN)
    with infiniops.use_backend("cpu"):
        assert (toy.prepack().layout, four_bit.prepack().layout) == (PLAIN, "cpu_panels")
    with pytest.raises(ValueError, match=r"the layout 'cpu_panels' is for w4a16 and .* weights, not toy"):
        toy.repack("cpu_panels")


def test_a_layout_needs_a_kernel_that_reads_it(install):  # noqa: F811
    install(Registry({"linear": replace(KERNEL, layouts=(PLAIN,))}, layouts=(REVERSED,)))
    weight = quantize_weight(torch.randn(8, 32), "toy")
    assert "needs an Implementation of linear with layouts=" in explain(linear, torch.ones(1, 32), weight)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_layer_compiles_whole(layout, dynamic):
    torch.compiler.reset()
    layer = mlp().up_proj
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (2, 5):
        x = torch.randn(rows, 64, requires_grad=True)
        assert torch.equal(compiled(x), layer(x))


def test_quantize_makes_joined_generic_layers(layout):
    (gate, up), x = mlp().values(), torch.randn(3, 64)
    assert (type(up), up.scheme, up.quantized_weight.layout) == (QuantizedLinear, "toy", layout)
    assert f"scheme=toy, levels=63, layout={layout}" in repr(up)
    assert relative_error(up(x), x @ up.dequantize().T + up.bias) < 1e-6
    assert relative_error(find_joined([gate, up])(x), torch.cat([gate(x), up(x)], dim=1)) < 1e-6


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_plain_and_loads(layout, assign):
    source, target, x = mlp().up_proj, mlp().up_proj.to("meta" if assign else "cpu"), torch.randn(3, 64)
    state, address = source.state_dict(), target.weight_codes.data_ptr()
    keys = {"bias", "weight_codes", "weight_scales", "weight_offsets", "setting_in_features", "setting_levels"}
    assert state.keys() == keys
    assert torch.equal(state["weight_codes"], source.quantized_weight.unpack().codes)
    target.load_state_dict(state, assign=assign)
    assert torch.equal(target(x), source(x))
    assert assign or target.weight_codes.data_ptr() == address
    with pytest.raises(RuntimeError, match="levels=63, and this one has levels=31"):
        mlp(QuantizationConfig("toy", symmetric=True)).up_proj.load_state_dict(state, assign=assign)


def test_copies_pickles_and_casts(layout):
    layer, x = mlp().up_proj, torch.randn(3, 64)
    rebuilt = QuantizedLinear.from_weight(layer.quantized_weight, layer.bias)
    for other in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        rebuilt,
        copy.deepcopy(layer).double().float(),
    ):
        assert (other.layout, other.weight_scales.dtype) == (layout, FP8)
        assert torch.equal(other(x), layer(x))


def test_shards(layout, monkeypatch):
    layer, x = mlp().up_proj, torch.randn(3, 64)
    outputs, inputs = ([layer.shard(dim, rank, 2) for rank in range(2)] for dim in (0, 1))
    assert relative_error(torch.cat([shard(x) for shard in outputs], dim=1), layer(x)) < 1e-6
    assert relative_error(inputs[0](x[:, :32]) + inputs[1](x[:, 32:]), layer(x)) < 1e-6
    with pytest.raises(ValueError, match=r"in_features=48 .* blocks of 16"):
        QuantizedLinear.from_float(nn.Linear(48, 8), "toy").shard(1, 0, 2)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sum_over_(shard := layer.shard(1, 0, 1), dist.group.WORLD, 1)
        assert torch.equal(pickle.loads(pickle.dumps(shard))(x), layer(x))
    finally:
        dist.destroy_process_group()
