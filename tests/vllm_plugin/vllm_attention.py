"""Steps of vLLM's attention layers on CPU tensors. Its GPU model runner's functions make caches and metadata."""

import itertools
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm_checkpoints import OLD
from vllm_on_cpu import set_forward_context

# isort: split
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu import attn_utils

CPU, CACHE_BYTES, TABLE_WIDTH = torch.device("cpu"), 2**22, 8


class OurCalls(TorchDispatchMode):
    """Notes the name of each of our operators that runs, with the tokens or the sequences of its first tensor."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if operator.namespace == "infiniops":
            self.calls.add((operator.overloadpacket.__name__, *args[0].shape[:-2]))
        return operator(*args, **kwargs or {})


def construct(config, kind, *arguments, index=0, **keywords):
    with set_default_torch_dtype(config.model_config.dtype):
        return kind(*arguments, cache_config=config.cache_config, prefix=f"model.layers.{index}.attn", **keywords)


def _plan_caches(config):
    if OLD:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_configs

        return get_kv_cache_configs(config, [attn_utils.get_kv_cache_spec(config)], [CACHE_BYTES])[0]
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache

    backends = [layer.attn_backend for layer in config.compilation_config.static_forward_context.values()]
    layers = [attn_utils.get_kv_cache_layer_configs(config)]
    resolve_kv_cache_layout(config, [[each.name for each in get_supported_kv_cache_layouts(backends)]])
    return plan_kv_cache(config, layers, [CACHE_BYTES], get_global_kv_cache_groups(config, layers))[1][0]


@dataclass
class Sequence:
    pages: torch.Tensor
    """[cache group, TABLE_WIDTH]."""
    length: int = 0
    history: dict = field(default_factory=dict)
    """For each layer that writes a cache, the keys and the values so far."""


class Runner:
    """Allocates the caches of the layers that were constructed in `config`, and gives sequences pages in any order."""

    def __init__(self, config):
        self.config, self.plan, layers = config, _plan_caches(config), config.compilation_config.static_forward_context
        self.groups, self.graphs, sizes = attn_utils.init_attn_backend(self.plan, config, CPU)
        if OLD:
            attn_utils.init_kv_cache(
                [], layers, self.plan, self.groups, CPU, config.cache_config.cache_dtype, sizes, config
            )
        else:
            groups = [*itertools.chain(*self.groups)]
            attn_utils.init_kv_cache(layers, self.plan, CPU, sizes, config, attn_groups=groups)
        for layer in layers.values():  # Neither format has a number with all bits set.
            layer.kv_cache.view(torch.uint8).fill_(255)
        self.page_sizes = torch.tensor(sizes)[:, None]
        self._free = iter((1 + torch.randperm(self.plan.num_blocks - 1)).tolist())

    def sequence(self):
        return Sequence(torch.tensor([[next(self._free) for _ in range(TABLE_WIDTH)] for _ in self.groups]))

    def step(self, sequences, counts, more_sequences=0, more_tokens=0, **options):
        """Give each sequence `counts` new tokens, and return the forward context. The others are padding."""
        slots = []
        for sequence, count in zip(sequences, counts, strict=True):
            places = torch.arange(sequence.length, sequence.length + count)
            slots.append(
                sequence.pages.gather(1, places // self.page_sizes) * self.page_sizes + places % self.page_sizes
            )
            sequence.length += count
        slots = torch.cat([*slots, torch.full((len(self.groups), more_tokens), -1)], 1)
        tables = [each.pages for each in sequences] + [torch.zeros_like(sequences[0].pages)] * more_sequences
        lengths = torch.tensor([each.length for each in sequences] + [0] * more_sequences, dtype=torch.int32)
        starts = torch.tensor([0, *counts, *[0] * more_sequences]).cumsum(0).int()
        self.slots, self.metadata = (
            slots,
            attn_utils.build_attn_metadata(
                *(self.groups, len(lengths), slots.shape[1], starts, starts, max(counts), lengths, int(lengths.max())),
                *(torch.stack(tables, 1).int(), slots, self.plan),
                seq_lens_cpu_upper_bound=lengths,
                **options,
            ),
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.plan)
        return set_forward_context(self.metadata, self.config, slot_mapping=by_layer)


def exact_attention(query, keys, values, scale, window=None, softcap=None, sinks=None, slopes=None):
    """The query is [new tokens, H, D], and the others are [all tokens, Hkv, D]. The result is in float64."""
    keys, values = (each.double().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    logits = scale * torch.einsum("thd,shd->hts", query.double(), keys)
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if slopes is not None:
        logits = logits - torch.tensor(slopes)[:, None, None] * distance
    logits = logits.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.double()[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hts,shd->thd", logits.softmax(2)[..., : len(keys)], values).flatten(1)
