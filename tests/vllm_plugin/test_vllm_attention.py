"""The plug-in's attention backends inside vLLM's layers, on CPU tensors, against float64."""

import copy
import pickle
from types import SimpleNamespace

import packers
import pytest
import torch
from support import assert_rows_close
from vllm_checkpoints import NO_VLLM, OLD

pytest.importorskip("vllm", reason=NO_VLLM)

from vllm_attention import OurCalls, Runner, construct, exact_attention
from vllm_on_cpu import configured, loaded, set_forward_context

# isort: split
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.model_executor.layers import attention as layers
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

import infiniops

HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 64, 0.2
OURS, PREFILL, DECODE = "InfiniOpsAttentionBackend", "attention_prefill", "attention_decode"
SPECULATING = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    settings = {"head_dim": WIDTH, "max_position_embeddings": 128, "architectures": ["LlamaForCausalLM"]}
    model = packers.float_model(**settings, dtype="bfloat16")
    return packers.write(tmp_path_factory.mktemp("llama"), model, model.state_dict(), None)


@pytest.fixture
def hopper(monkeypatch):
    from infiniops.vllm.attention import selection

    monkeypatch.setattr(selection, "current_device", lambda: SimpleNamespace(has_wgmma=True))


def asking(folder, **arguments):
    return configured(folder, **{"attention_backend": "CUSTOM", "block_size": 16} | arguments)


def attention(config, kind=Attention, **keywords):
    return construct(config, kind, HEADS, WIDTH, SCALE, num_kv_heads=KV_HEADS, **keywords)


def stored(rows, layer, scale):
    """Return what the cache holds of keys or values."""
    if layer.kv_cache_dtype != "fp8":
        return rows
    return (rows.float() / scale.view(-1, 1)).to(torch.float8_e4m3fn).double() * scale.view(-1, 1)


def run_step(runner, options, sequences, counts, unseen_tokens=0, **padding):
    """Check a step of each layer in `options`, and return the operator that ran. Metadata omits `unseen_tokens`."""
    tokens = sum(counts) + padding.get("more_tokens", 0) + unseen_tokens
    by_name = runner.config.compilation_config.static_forward_context
    with runner.step(sequences, counts, **padding):
        for layer, keywords in options.items():
            joined = torch.randn(tokens, (HEADS + 2 * KV_HEADS) * WIDTH).to(layer.dtype)
            parts = joined.split([HEADS * WIDTH, KV_HEADS * WIDTH, KV_HEADS * WIDTH], 1)
            result = layer(*parts)[: sum(counts)].double().split(counts)
            query, key, value = (part[: sum(counts)].unflatten(1, (-1, WIDTH)).split(counts) for part in parts)
            writer = by_name.get(layer.kv_sharing_target_layer_name, layer)
            for index, sequence in enumerate(sequences):
                if writer is layer:
                    new = stored(key[index], layer, layer._k_scale), stored(value[index], layer, layer._v_scale)
                    sequence.history[layer] = [*sequence.history.get(layer, ()), new]
                keys, values = map(torch.cat, zip(*sequence.history[writer], strict=True))
                assert_rows_close(result[index], exact_attention(query[index], keys, values, SCALE, **keywords))
    return DECODE if runner.metadata[layer.layer_name].decode_tokens else PREFILL


@pytest.mark.parametrize(
    "arguments",
    [{}, {"dtype": "float16", "block_size": 32}, {"kv_cache_dtype": "bfloat16"}, {"kv_cache_dtype": "fp8"}],
    ids=str,
)
def test_every_option_is_exact_through_chunks_decoding_and_a_shared_prefix(llama, arguments):
    sinks, slopes = torch.nn.Parameter(torch.randn(HEADS).bfloat16()), [0.5, 0.25, 0.1, 0.01]
    with asking(llama, **arguments) as config:
        options = {
            attention(config, logits_soft_cap=0): {},
            attention(config, index=1, per_layer_sliding_window=20, sinks=sinks): {"window": 20, "sinks": sinks},
            attention(config, index=2, logits_soft_cap=2.0): {"softcap": 2.0},
            attention(config, index=3, alibi_slopes=slopes): {"slopes": slopes},
            attention(config, index=4, kv_sharing_target_layer_name="model.layers.2.attn"): {},
        }
        assert {layer.attn_backend.__name__ for layer in options} == {OURS}
        for index, layer in enumerate(options):  # A checkpoint has a scale for each layer, or for each KV head.
            layer._k_scale, layer._v_scale = (0.02 + torch.rand([KV_HEADS][: index % 2]) / 10 for _ in range(2))
        runner = Runner(config)
        first, second, third = (runner.sequence() for _ in range(3))
        assert run_step(runner, options, [first], [32]) == PREFILL
        third.length, third.history, shared = 32, copy.copy(first.history), 32 // runner.page_sizes[0, 0]
        third.pages[:, :shared] = first.pages[:, :shared]
        assert run_step(runner, options, [first, second], [9, 5]) == PREFILL
        assert run_step(runner, options, [second, first, third], [1, 1, 45], unseen_tokens=3) == PREFILL
        assert run_step(runner, options, [third, first, second], [1, 1, 1]) == DECODE
        assert run_step(runner, options, [first, third], [1, 1], more_sequences=2, more_tokens=2) == DECODE
        assert run_step(runner, options, [second], [1], unseen_tokens=1) == DECODE


@pytest.mark.parametrize(
    ("counts", "padding", "operator"),
    [
        ([3, 3], {}, DECODE),
        ([3, 3], {"more_sequences": 1, "more_tokens": 3}, DECODE),
        ([1, 1], {"more_tokens": 2}, DECODE),
        ([3, 1], {}, PREFILL),
        ([2, 2], {}, PREFILL),
        ([3, 1], {"more_tokens": 2}, PREFILL),
        ([3, 2, 1], {"more_sequences": 1, "more_tokens": 6}, PREFILL),
        ([1, 1], {"more_sequences": 2}, PREFILL),
    ],
    ids=str,
)
def test_speculative_tokens_decode_only_if_every_sequence_has_them_all(llama, counts, padding, operator):
    with asking(llama, **SPECULATING) as config:
        options, runner = {attention(config): {}}, Runner(config)
        sequences = [runner.sequence() for _ in counts]
        run_step(runner, options, sequences, [15, 30, 7][: len(counts)])
        assert run_step(runner, options, sequences, counts, **padding) == operator


@pytest.mark.parametrize(("mode", "counts"), [("FULL", [20, 3]), ("FULL_AND_PIECEWISE", [1, 1])])
def test_metadata_from_a_capture_serves_whatever_batch_its_graph_is_replayed_on(llama, mode, counts):
    """A replay runs the captured operator on the captured buffers, which vLLM has refilled."""
    with asking(llama) as config:
        config.compilation_config.cudagraph_mode = CUDAGraphMode[mode]
        layer, runner = attention(config), Runner(config)
        assert runner.graphs.min_cg_support.name == "ALWAYS"
        runner.step([runner.sequence() for _ in range(24)], [1] * 24, for_cudagraph_capture=True)
        [captured], step = runner.metadata.values(), runner.step

        def replay(*arguments, **padding):
            context = step(*arguments, **padding)
            for name in ("query_start_loc", "seq_lens", "block_table"):
                getattr(captured, name).copy_(getattr(runner.metadata[layer.layer_name], name))
            runner.metadata[layer.layer_name] = captured
            return context

        runner.step, sequences = replay, [runner.sequence(), runner.sequence()]
        run_step(runner, {layer: {}}, sequences, counts, more_sequences=22, more_tokens=24 - sum(counts))


def test_a_profiling_run_has_no_cache_and_no_metadata(llama):
    with asking(llama) as config, set_forward_context(None, config):
        rows = torch.randn(5, KV_HEADS * WIDTH).bfloat16()
        assert not attention(config)(rows.repeat(1, 2), rows, rows).any()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_warm_up_runs_every_range_of_batches(llama, cache):
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "enforce_eager": False, "kv_cache_dtype": cache}
    with asking(llama, **limits, **SPECULATING) as config:
        attention(config, sinks=torch.nn.Parameter(torch.zeros(HEADS)))
        with OurCalls() as ours:
            Runner(config)
    assert {("attention_decode", batch, tokens) for batch in (1, 2, 4) for tokens in (1, 3)} <= ours.calls
    assert {(name, tokens) for name in ("attention_prefill", "write_kv_cache") for tokens in (1, 2, 4, 8)} <= ours.calls


def test_a_step_that_is_not_causal_is_refused(llama):
    with asking(llama) as config:
        attention(config)
        with pytest.raises(NotImplementedError, match="only causal"):
            (runner := Runner(config)).step([runner.sequence()], [4], causal=False)


def test_the_choice_reaches_a_spawned_worker(llama):
    with asking(llama) as config:
        assert pickle.loads(pickle.dumps(config.attention_config)).backend.get_class().__name__ == OURS


def test_it_is_the_default_on_hopper_and_the_log_and_the_compile_cache_know(llama, log, request):
    from infiniops.vllm import record

    def load(**arguments):
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(record, "_decisions", record.hashlib.sha256())
            with loaded(llama, **arguments) as (model, _):
                return model.model.layers[0].self_attn.attn.attn_backend.__name__, record.cache_key()

    elsewhere = load()
    request.getfixturevalue("hopper")
    default, chosen = load(), load(attention_backend="CPU_ATTN")
    assert (elsewhere[0], default[0], chosen[0]) == ("CPUAttentionBackend", OURS, "CPUAttentionBackend")
    assert default[1] not in (elsewhere[1], chosen[1])
    assert {line.partition("; attention has ")[2] for line in log()} == {
        "1 layer (1 on CPUAttentionBackend): our attention is the default only on Hopper",
        f"1 layer (1 on {OURS})",
        "1 layer (1 on CPUAttentionBackend)",
    }


def stays_on_vllm(config, reason, **keywords):
    from infiniops.vllm import record

    record.reasons.clear()
    assert not attention(config, **keywords).attn_backend.__name__.endswith(OURS)
    assert reason in "".join(record.reasons)


def test_heads_of_a_size_that_was_not_measured_faster_stay_on_vllm_by_default(llama, hopper):
    from infiniops.vllm.attention import selection

    with configured(llama):
        settings = SimpleNamespace(use_mla=False, kv_cache_dtype="auto", head_size=96)
        assert "heads of 64 or 128" in selection.default_declines(settings)


def set_setting(config, path, value):
    *owners, name = path.split(".")
    for owner in owners:
        config = getattr(config, owner)
    setattr(config, name, value)


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("cache_config.cache_dtype", "fp8", "fp8 cache"),
        ("attention_config.flash_attn_version", 3, "version of FlashAttention"),
        ("compilation_config.cudagraph_mode", CUDAGraphMode.FULL, "mixed batches"),
    ],
)
def test_what_is_not_measured_faster_is_ours_only_on_request(llama, hopper, setting, value, reason):
    from infiniops.vllm.attention import selection

    with asking(llama) as config:
        set_setting(config, setting, value)
        assert attention(config).attn_backend.__name__ == OURS
        config.attention_config.backend = None
        assert reason in selection.default_declines(
            SimpleNamespace(use_mla=False, kv_cache_dtype=config.cache_config.cache_dtype)
        )


@pytest.mark.parametrize(
    ("setting", "value", "reason"),
    [
        ("attention_config.use_non_causal", True, "non-causal"),
        ("cache_config.cache_dtype", "float16", "another dtype"),
        ("cache_config.block_size", 8, "block_size"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.prefill_context_parallel_size", 2, "PCP"),
        ("model_config.model_arch_config.is_mm_prefix_lm", True, "multimodal"),
        ("model_config.model_arch_config.rswa_window", 16, "mask"),
        ("kv_transfer_config", KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both"), "KV connector"),
    ],
)
def test_a_setting_that_we_do_not_serve_stays_on_vllm_or_is_refused(llama, hopper, setting, value, reason):
    with asking(llama) as config:
        set_setting(config, setting, value)
        with pytest.raises(ValueError, match=f"InfiniOps cannot serve.*{reason}"):
            attention(config)
        config.attention_config.backend = None
        stays_on_vllm(config, reason)


def test_batch_invariance_and_other_cache_formats_are_refused(llama, monkeypatch):
    with asking(llama) as config:
        for format in ("fp8_e5m2", "int8_per_token_head"):
            config.cache_config.cache_dtype = format
            with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
                attention(config)
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        with pytest.raises(ValueError, match="batch invariance"):
            attention(config)


@pytest.mark.parametrize("backend", [None, "CUSTOM"])
@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        ("EncoderOnlyAttention", {}),
        ("CrossAttention", {}),
        ("PrefillPrefixLMAttention", {}),
        ("ChunkedLocalAttention", {"attention_chunk_size": 32}),
        ("Attention", {"head_size_v": 32}),
    ],
)
def test_a_layer_with_another_mask_or_shape_stays_on_vllm(llama, hopper, backend, kind, keywords):
    with asking(llama, attention_backend=backend) as config:
        stays_on_vllm(config, "of a kind", kind=getattr(layers, kind), **keywords)
        assert attention(config, index=1).attn_backend.__name__ == OURS


@register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN)
class NoPrefill(MLAPrefillBackend):
    """vLLM 0.26 has no prefill of MLA for a CPU, and constructs no layer without one."""

    get_name = run_prefill_new_tokens = run_prefill_context_chunk = None


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_latent_attention_decodes_exactly_in_the_absorbed_form(tmp_path, cache):
    """vLLM fills this cache with a CUDA kernel, so here `write_kv_cache` does."""
    sizes = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 16, "q_lora_rank": None, "kv_lora_rank": 512}
    model = packers.float_model("deepseek_v3", **sizes, max_position_embeddings=128, num_key_value_heads=HEADS)
    model.config.architectures, model.config.dtype = ["DeepseekV3ForCausalLM"], "bfloat16"
    packers.write(tmp_path, model, {}, None)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "enforce_eager": False}
    with asking(tmp_path, kv_cache_dtype=cache, **limits, **SPECULATING) as config:
        up = ColumnParallelLinear(512, HEADS * 48, bias=False, params_dtype=torch.bfloat16)
        up.weight.normal_(std=512**-0.5)
        layer = construct(config, MLAAttention, HEADS, 0.1, **sizes, kv_b_proj=up)
        assert layer.attn_backend.__name__ == "InfiniOpsMLABackend"
        layer.process_weights_after_loading(*[torch.bfloat16] * OLD)
        layer._k_scale.fill_(0.05)
        with OurCalls() as ours:
            runner = Runner(config)
        assert {("attention_decode", batch, tokens) for batch in (1, 2, 4) for tokens in (1, 2, 3)} <= ours.calls
        pages, scale = layer.kv_cache[:, :, None], layer._k_scale if cache == "fp8" else None
        pages = pages.view(torch.float8_e4m3fn) if cache == "fp8" else pages
        sequences = [runner.sequence(), runner.sequence()]
        for step, count in enumerate([3, 3, 3, 1, 3, 2, 3, 1, 3]):
            batch, padding = sequences[: 1 + (step > 2)], step % 2
            tokens = count * (len(batch) + padding)
            query, latent = torch.randn(tokens, HEADS, 96).bfloat16(), torch.randn(tokens, 1, 576).bfloat16()
            with runner.step(batch, [count] * len(batch), more_sequences=padding, more_tokens=padding * count):
                infiniops.write_kv_cache(latent, None, pages, None, runner.slots[0], k_scale=scale)
                result, metadata = query.new_empty(tokens, HEADS * 16), runner.metadata[layer.layer_name]
                layer.forward_impl(query, latent[:, 0, :512], latent[..., 512:], layer.kv_cache, metadata, result)
            for sequence, *new, rows in zip(
                batch, *(each.split(count) for each in (query, latent, result)), strict=False
            ):
                sequence.history.setdefault(layer, []).append(stored(new[1], layer, scale).double())
                compressed, rotary = torch.cat(sequence.history[layer]).split([512, 64], 2)
                keys, values = (compressed @ up.weight.double().T).view(-1, HEADS, 48).split([32, 16], 2)
                keys = torch.cat([keys, rotary.expand(-1, HEADS, -1)], 2)
                assert_rows_close(rows.double(), exact_attention(new[0], keys, values, 0.1))
