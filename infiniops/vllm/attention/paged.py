"""The backend for attention over keys and values: `attention_decode` for uniform decoding, else `attention_prefill`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.attention_decode import attention_decode
from ...ops.attention_prefill import attention_prefill
from ...ops.kv_cache.attention import LARGEST_VALUE_DIM
from ...ops.write_kv_cache import write_kv_cache
from ...utils.arithmetic import ceil_div
from ...utils.checks import FP8
from ..interfaces import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    PackedKVCache,
    current_config,
    has_ragged_graphs,
)
from ..warm_up import range_tops
from .capabilities import FP8_CACHES, Capabilities


class InfiniOpsAttentionBackend(Capabilities, PackedKVCache, AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type["InfiniOpsAttentionImpl"]:
        return InfiniOpsAttentionImpl

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= LARGEST_VALUE_DIM

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class Step:
    """A step's metadata. The tensors are vLLM's own buffers, which it refills before it replays a CUDA graph."""

    num_actual_tokens: int
    """The rows of the query to compute. Any others are padding."""
    decode_tokens: int | None
    """In a step of uniform decoding, each sequence's new tokens. Sequences of length 0 may follow, as padding."""
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


class StepBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """Only chooses the operator, because the kernels divide their work on the GPU."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM captures a ragged graph on a batch that may happen to be uniform.
        self._decode_tokens = () if has_ragged_graphs(vllm_config) else {1, 1 + vllm_config.num_speculative_tokens}
        if not vllm_config.model_config.enforce_eager:
            self._warm_up()

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise NotImplementedError("InfiniOps has only causal attention, so choose another --attention-backend.")
        tensors = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor
        each = batch.max_query_len
        if each in self._decode_tokens and (tokens := each * batch.num_reqs) <= batch.num_actual_tokens:
            # Padding can make up for a shorter sequence in that count, so also count without it.
            starts = batch.query_start_loc_cpu.tolist()
            if starts[-1] == each * starts.index(starts[-1]):
                return Step(tokens, each, *tensors)
        return Step(batch.num_actual_tokens, None, *tensors)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that was computed from the buffers."""

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Build the kernels of every range of batches, on empty sequences. The page size is not known any earlier."""
        config, spec, device = self.vllm_config, self.kv_cache_spec, self.device
        limits, pages = config.scheduler_config, ceil_div(config.model_config.max_model_len, spec.block_size)
        cache = torch.zeros(2, spec.block_size, spec.num_kv_heads, 2 * spec.head_size, dtype=spec.dtype, device=device)

        def empty_step(tokens: int, sequences: int, decode_tokens: int | None) -> Step:
            shapes = (sequences + 1,), (sequences,), (sequences, pages)
            return Step(tokens, decode_tokens, *(cache.new_zeros(shape, dtype=torch.int32) for shape in shapes))

        steps = [empty_step(tokens, 1, None) for tokens in range_tops(limits.max_num_batched_tokens)]
        for each in self._decode_tokens:
            steps += [empty_step(each * batch, batch, each) for batch in range_tops(limits.max_num_seqs)]
        for layer in (config.compilation_config.static_forward_context[name] for name in self.layer_names):
            for step in steps:
                query, key, output = (
                    cache.new_zeros(step.num_actual_tokens, heads, layer.head_size, dtype=layer.dtype)
                    for heads in (layer.num_heads, layer.num_kv_heads, layer.num_heads)
                )
                skipped = torch.full((len(key),), -1, device=device)
                layer.impl.do_kv_cache_update(layer, key, key, cache.transpose(1, 2), skipped)
                layer.impl.forward(layer, query, key, key, cache.transpose(1, 2), step, output)


class InfiniOpsAttentionImpl(AttentionImpl):  # type: ignore[misc]
    """The query stays in 16 bits, even with an fp8 cache."""

    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self._layers = current_config().compilation_config.static_forward_context
        self._options: dict[str, Any] = {
            "window": sliding_window,
            "softcap": logits_soft_cap or None,  # For vLLM, 0 also means no cap.
            "sinks": sinks,
            "alibi_slopes": None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32),
        }

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if (tokens := slot_mapping.shape[0]) < key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        keys, values, scales = self._caches(layer, kv_cache)
        write_kv_cache(key, value, keys, values, slot_mapping[: key.shape[0]], **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("InfiniOps does not quantize attention's output.")
        if (step := attn_metadata) is None:  # vLLM is measuring its memory, or capturing the graphs around attention.
            return output.zero_()
        out, tokens = output, step.num_actual_tokens
        if tokens < query.shape[0]:
            query, out = query[:tokens], out[:tokens]
        keys, values, scales = self._caches(layer, kv_cache)
        options = {"scale": self.scale, **self._options, **scales}
        if step.decode_tokens is None:
            starts = step.query_start_loc
            attention_prefill(query, keys, values, step.seq_lens, starts, step.block_table, out=out, **options)
        else:
            shape = -1, step.decode_tokens, *query.shape[1:]
            query, out = query.view(shape), out.view(shape)
            attention_decode(query, keys, values, step.seq_lens, step.block_table, out=out, **options)
        return output

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the keys and the values as [pages, page_size, Hkv, D], and their scales as keywords."""
        scales = {}
        if self.kv_cache_dtype in FP8_CACHES:
            # vLLM may change the scales after it has captured its graphs, so the kernels read them from memory.
            writer = self._layers.get(layer.kv_sharing_target_layer_name, layer)
            kv_cache, scales = kv_cache.view(FP8), {"k_scale": writer._k_scale, "v_scale": writer._v_scale}
        keys, values = kv_cache.transpose(1, 2).chunk(2, 3)
        return keys, values, scales
