import copy
import pickle

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8, relative_error
from torch import nn

import infiniops
from infiniops import QuantizationConfig
from infiniops.nn import DecodeAttention, GroupedLinear, LinearFP8, LinearW4, LinearW8A8, PagedKVCache

LAYERS = pytest.mark.parametrize("kind", [LinearW8A8, LinearFP8, LinearW4])


def small_model():
    block = nn.ModuleDict({"up": nn.Linear(64, 96), "down": nn.Linear(96, 64, bias=False)})
    return nn.ModuleDict({"block": block, "lm_head": nn.Linear(64, 10)})


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("kind", "scheme", "rounding", "activation_rounding"),
    [
        (LinearW8A8, None, 0.005, 0.01),
        (LinearW4, None, 0.08, 0.01),
        (LinearW4, "w4a8", 0.08, 0.01),
        (LinearFP8, None, 0.03, 0.035),
        (LinearFP8, "fp8_block", 0.03, 0.035),
    ],
)
def test_from_float_keeps_the_layers_function(device, kind, scheme, rounding, activation_rounding):
    linear, x = nn.Linear(200, 50, device=device), torch.randn(2, 3, 200, device=device)
    layer = kind.from_float(linear, scheme)
    assert relative_error(layer.dequantize(), linear.weight.detach()) < rounding
    assert relative_error(layer(x), x @ layer.dequantize().T + layer.bias) < activation_rounding


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "fp8_block"])
def test_each_expert_is_the_linear_layer_of_its_scheme(device, scheme):
    linears = [nn.Linear(300, 140, bias=False, device=device) for _ in range(3)]
    saved = GroupedLinear.from_float(torch.stack([linear.weight for linear in linears]), scheme)
    experts = GroupedLinear(3, 300, 140, scheme).to(device, torch.half)
    layers = infiniops.quantize_(nn.Sequential(*linears), scheme)
    experts.load_state_dict(saved.state_dict())
    assert torch.equal(experts.dequantize(), torch.stack([layer.dequantize() for layer in layers]))
    x, sizes = torch.randn(7, 300, device=device), torch.tensor([7, 0, 0], device=device)
    graph = infiniops.capture(experts, x, sizes)
    expected = torch.cat([layers[0](x[:2]), layers[2](x[2:6]), x.new_zeros(1, 140)])
    assert relative_error(graph(x, sizes.new_tensor([2, 0, 4])), expected) < 0.002


def test_stored_format():
    """What a release has saved must keep loading: these names, dtypes and bit orders are fixed."""
    w4, w8 = LinearW4(8, 1, group_size=16), LinearW8A8(2, 1, bias=False)
    w4.load_state_dict(
        {
            "weight_codes": torch.tensor([[0x76543210]], dtype=torch.int32),
            "weight_scales": torch.tensor([[0.5]]),
            "weight_zeros": torch.tensor([[2]], dtype=torch.uint8),
            "group_size": torch.tensor(16),
            "bias": torch.zeros(1),
        }
    )
    w8.load_state_dict({"weight_packed": torch.tensor([[-128, 3]]).char(), "weight_scale": torch.tensor([2.0])})
    assert w4.dequantize().tolist() == [[-1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5]]
    assert w8.dequantize().tolist() == [[-256, 6]]
    fp8 = LinearFP8(129, 1, bias=False, block_scales=True)
    fp8.load_state_dict({"weight_packed": torch.ones(1, 129).to(FP8), "weight_scale": torch.tensor([[2.0, 3.0]])})
    assert fp8.dequantize().tolist() == [[2] * 128 + [3]]


@DEFAULT_DISPATCH
@LAYERS
@pytest.mark.parametrize(("into", "assign"), [("cpu", False), ("meta", True)])
def test_a_state_dict_loads_on_any_device(device, kind, into, assign):
    saved, loaded = kind(200, 50, device=device), kind(200, 50, device=into)
    loaded.load_state_dict({name: tensor.cpu() for name, tensor in saved.state_dict().items()}, assign=assign)
    assert torch.equal(loaded.dequantize(), saved.dequantize().cpu())
    assert getattr(loaded, "layout", "cpu_panels") == "cpu_panels"


@DEFAULT_DISPATCH
@LAYERS
def test_a_captured_graph_sees_a_loaded_state_dict(device, kind):
    layer, other, x = kind(200, 50, device=device), kind(200, 50, device=device), torch.randn(2, 200, device=device)
    graph, places = infiniops.capture(layer, x), [tensor.data_ptr() for tensor in layer.buffers()]
    layer.load_state_dict(other.state_dict())
    assert places == [tensor.data_ptr() for tensor in layer.buffers()]
    assert torch.equal(graph(x), other(x))


def test_another_group_size_needs_assign():
    saved, layer = LinearW4(160, 8, group_size=96), LinearW4(160, 8)  # Both have two groups.
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="group_size must be the layer's 128, got 96"):
        layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer.dequantize(), before)
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(layer.dequantize(), saved.dequantize())


@pytest.mark.parametrize("group_size", [128, torch.tensor([128, 128]), torch.tensor(24)])
def test_a_wrong_stored_group_size_is_named(group_size):
    with pytest.raises(RuntimeError, match=r"group_size must be a (tensor of one integer|multiple of 16)"):
        LinearW4(64, 8).load_state_dict(LinearW4(64, 8).state_dict() | {"group_size": group_size}, assign=True)


@LAYERS
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_that_does_not_fit_changes_nothing(kind, assign):
    layer = kind(64, 8)
    before, floats = layer.dequantize(), {name: tensor.float() for name, tensor in kind(64, 8).state_dict().items()}
    for state, says in (
        (floats, "must be torch.(int|float8)|must be a tensor of one integer"),
        (kind(32, 8).state_dict(), "must be of shape"),
        (kind(64, 8).state_dict() | {"bias": torch.ones(3)}, r"bias must be of shape \[8\]"),
    ):
        with pytest.raises(RuntimeError, match=says):
            layer.load_state_dict(state, assign=assign)
        assert torch.equal(layer.dequantize(), before)


@DEFAULT_DISPATCH
@LAYERS
def test_moves_casts_and_copies_keep_the_weight(device, kind):
    layer = kind(200, 50)
    weight = layer.dequantize()
    layer.to(device, torch.bfloat16)
    assert layer.bias.dtype == torch.bfloat16
    assert getattr(layer, "layout", None) != "plain"
    for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().half()):
        assert torch.equal(other.dequantize().cpu(), weight)


@LAYERS
def test_the_meta_device(kind):
    with torch.device("meta"):
        layer = kind(200, 50)
        assert layer(torch.empty(3, 200)).shape == (3, 50)
    source = kind(200, 50)
    layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(layer.dequantize(), source.dequantize())


def test_quantize_follows_ignore_and_overrides():
    model = small_model()
    assert infiniops.quantize_(model, QuantizationConfig(group_size=32, overrides={"down": "w8a8"})) is model
    assert [type(layer) for layer in (*model.block.values(), model.lm_head)] == [LinearW4, LinearW8A8, nn.Linear]
    assert model.block.up.group_size == 32


def test_quantize_keeps_a_shared_layer_shared():
    shared = nn.Linear(8, 8)
    model = infiniops.quantize_(nn.Sequential(shared, shared), "w8a8")
    assert isinstance(model[0], LinearW8A8)
    assert model[0] is model[1]


@pytest.mark.parametrize(
    ("config", "error", "says"),
    [
        (QuantizationConfig(overrides={"dwon": "w8a8"}), ValueError, "'dwon' matches no nn.Linear"),
        (QuantizationConfig(overrides={"lm_head": "w8a8"}), ValueError, "outside ignore"),
        (QuantizationConfig(ignore=()), ValueError, "lm_head: weight must be finite"),
    ],
)
def test_a_config_that_does_not_fit_leaves_the_model_as_it_was(config, error, says):
    model = small_model()
    model.lm_head.weight.data[0, 0] = torch.inf
    before = list(model.modules())
    with pytest.raises(error, match=says):
        infiniops.quantize_(model, config)
    assert list(model.modules()) == before


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("dtype", [FP8, torch.complex64])
def test_a_weight_that_is_not_plain_floats_leaves_the_model_as_it_was(scheme, dtype):
    model = small_model()
    model.block.down.weight.data = model.block.down.weight.data.to(dtype)
    with pytest.raises(TypeError, match=rf"block\.down: weight must be torch.float16.*got {dtype}"):
        infiniops.quantize_(model, scheme)
    assert type(model.block.up) is nn.Linear


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: infiniops.quantize_("org/model", "fp8"), TypeError, "model must be a torch.nn.Module, got str"),
        (lambda: infiniops.quantize_(small_model(), "fp8", device="cuda:99"), ValueError, "a GPU that is not there"),
        (lambda: LinearW4.from_float(nn.Linear(8, 8), device="gpu"), ValueError, "unknown device 'gpu'"),
        (lambda: GroupedLinear(1, 8, 4)(torch.ones(2, 5), torch.tensor([2])), ValueError, r"input .* \[M, 8\]"),
        (lambda: DecodeAttention(torch.ones(1, 8, 2, 16)), TypeError, "cache must be a PagedKVCache, got Tensor"),
        (lambda: LinearW4(8, 8).quantized_weight.dequantize(torch.int8), TypeError, "dtype must be torch.float16"),
    ],
)
def test_a_wrong_argument_is_named(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_quantize_loses_no_hook():
    model = small_model()
    model.block.down.register_forward_hook(print)
    with pytest.raises(ValueError, match=r"block\.down has hooks"):
        infiniops.quantize_(model, "w8a8")


@LAYERS
def test_a_state_dict_owns_its_memory_as_safetensors_requires(kind):
    assert all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in kind(128, 3).state_dict().values())


def test_quantize_warns_of_a_pattern_that_matches_nothing():
    with pytest.warns(UserWarning, match="'lmhead' matches no module"):
        infiniops.quantize_(small_model(), QuantizationConfig(ignore="lmhead"))


@DEFAULT_DISPATCH
def test_attention_over_a_cache_written_through_its_block_table(device):
    attention = DecodeAttention(PagedKVCache(6, 4, 2, 16, device=device), scale=0.3)
    table, lengths = torch.tensor([[4, 1, 3], [0, 5, 2]], device=device), torch.tensor([10, 7], device=device)
    positions = torch.arange(10, device=device) - (10 - lengths[:, None])
    (keys, values), query = torch.randn(2, 2, 10, 2, 16, device=device), torch.randn(2, 2, 16, device=device)
    attention.cache.write(keys.flatten(0, 1), values.flatten(0, 1), attention.cache.slots(table, positions).flatten())
    logits = 0.3 * torch.einsum("bhd,bthd->bth", query, keys).masked_fill(positions[..., None] < 0, -torch.inf)
    expected = torch.einsum("bth,bthd->bhd", logits.softmax(dim=1), values)
    assert relative_error(attention(query, lengths, table), expected) < 0.002
    assert not attention.state_dict()


@DEFAULT_DISPATCH
@pytest.mark.parametrize(("kv_cache", "code"), [("fp8", FP8), (QuantizationConfig(kv_cache="int8"), torch.int8)])
def test_casts_and_copies_keep_an_8_bit_cache(device, kv_cache, code):
    attention = DecodeAttention(PagedKVCache(1, 8, 2, 16, kv_cache=kv_cache, device=device, dtype=torch.float16))
    attention.cache.write(*torch.randn(2, 8, 2, 16, device=device), torch.arange(8, device=device))
    inputs = torch.randn(1, 2, 16, device=device), torch.tensor([8], device=device)
    expected = attention(*inputs)
    for other in (copy.deepcopy(attention), pickle.loads(pickle.dumps(attention)), attention.bfloat16()):
        assert [each.dtype for each in other.cache.buffers()] == [code, code, torch.float32, torch.float32]
        assert torch.equal(other(*inputs), expected)
    assert not attention.state_dict()


def test_a_float_cache_follows_its_model_and_an_unknown_format_is_refused():
    cache = PagedKVCache(1, 8, 2, 16, kv_cache=QuantizationConfig()).half()
    assert [each.dtype for each in cache.buffers()] == [torch.float16] * 2
    with pytest.raises(ValueError, match=r"kv_cache.*int8"):
        PagedKVCache(1, 8, 2, 16, kv_cache="int4")


def test_decode_attention_passes_on_every_option():
    cache, query, lengths = PagedKVCache(2, 8, 2, 16), torch.randn(2, 3, 4, 16), torch.tensor([8, 5])
    options = {"scale": 0.5, "window": 4, "softcap": 2.0, "sinks": nn.Parameter(torch.randn(4))}
    attention = DecodeAttention(cache, **options, alibi_slopes=(slopes := torch.rand(4)))
    operands = (query, cache.keys.normal_(), cache.values.normal_(), lengths)
    expected = infiniops.attention_decode(*operands, **options, alibi_slopes=slopes, return_lse=True)
    assert all(map(torch.equal, attention(query, lengths, return_lse=True), expected))
    assert not attention.state_dict()
    assert attention.to("meta").sinks.is_meta


def test_a_cast_rounds_no_slope_or_sink_and_widens_no_fp8_cache():
    numbers = torch.rand(4)
    attention = DecodeAttention(PagedKVCache(2, 8, 2, 16), sinks=numbers, alibi_slopes=numbers).bfloat16()
    assert torch.equal(attention.sinks, numbers) and torch.equal(attention.alibi_slopes, numbers)
    assert attention.cache.keys.dtype == torch.bfloat16
    assert PagedKVCache(2, 8, 2, 16, dtype=FP8).half().keys.dtype == FP8
