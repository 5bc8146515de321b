"""The backend for latent attention (MLA). Only decoding is ours: vLLM's common code fills the cache and prefills."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention_decode import attention_decode
from ...utils.checks import FP8
from ..interfaces import AttentionCGSupport, MLACommonBackend, MLACommonImpl, MLACommonMetadataBuilder, QueryLenSupport
from ..warm_up import range_tops
from .capabilities import FP8_CACHES, Capabilities


class InfiniOpsMLABackend(Capabilities, MLACommonBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type["InfiniOpsMLAImpl"]:
        return InfiniOpsMLAImpl

    @staticmethod
    def get_builder_cls() -> type["LatentStepBuilder"]:
        return LatentStepBuilder


class LatentStepBuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if not vllm_config.model_config.enforce_eager:
            self._warm_up(vllm_config.compilation_config.static_forward_context[layer_names[0]])

    @torch.inference_mode()
    def _warm_up(self, layer: Any) -> None:
        """Build the kernels of every range of batches, on empty sequences."""
        config, spec = self.vllm_config, self.kv_cache_spec
        cache = torch.zeros(2, spec.block_size, layer.head_size, dtype=spec.dtype, device=self.device)
        for batch in range_tops(config.scheduler_config.max_num_seqs):
            table = cache.new_zeros(batch, 1, dtype=torch.int32)
            for each in range(1, 1 + self.reorder_batch_threshold):
                query = cache.new_zeros(batch * each, layer.num_heads, layer.head_size, dtype=config.model_config.dtype)
                layer.impl.decode(layer, query, cache, table[:, 0], table)


class InfiniOpsMLAImpl(MLACommonImpl):  # type: ignore[misc]
    supports_dcp = supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """The query's parts are the absorbed one and the rotary one."""
        batch = attn_metadata.decode
        return self.decode(layer, torch.cat(q, 2), kv_c_and_k_pe_cache, batch.seq_lens, batch.block_table), None

    def decode(self, layer: Any, query: Tensor, cache: Tensor, seq_lens: Tensor, block_table: Tensor) -> Tensor:
        """The query is [tokens, H, D], with as many tokens for each sequence. The cache is [pages, page_size, D]."""
        keys, scale = cache[:, :, None], None
        if self.kv_cache_dtype in FP8_CACHES:
            keys, scale = keys.view(FP8), layer._k_scale
        query, values = query.unflatten(0, (len(seq_lens), -1)), keys[..., : self.kv_lora_rank]
        out: Tensor = attention_decode(
            query, keys, values, seq_lens, block_table, scale=self.scale, k_scale=scale, v_scale=scale
        )
        return out.flatten(0, 1)
