"""Tiny random models, and ways to compare `hf.generate` with their own `generate`."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import transformers
from support import on, relative_error, target

from infiniops import hf, quantize_
from infiniops.generation.decoder import _decoders
from infiniops.generation.sequences import Sequences
from infiniops.nn import join_projections_

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
SIZES |= {"tie_word_embeddings": False}  # A tied random model repeats one token whatever it attends to.
GROUPED = {"intermediate_size": 160, "num_key_value_heads": 2, "head_dim": 16}
PROMPTS = torch.tensor([[5, 17, 80, 3, 44, 9], [0, 0, 0, 61, 2, 30]])
FUSED_TARGETS = [target("reference", "cpu"), target(None, "cuda"), target("nvidia", "cuda")]
FUSED, BOTH_PASSES = on(FUSED_TARGETS), on([*FUSED_TARGETS, target(None, "cpu")])
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
LATENT |= {"num_key_value_heads": 4, "head_dim": 8}
GEMMA_4 = {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8, "global_head_dim": 32}
GEMMA_4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
GEMMA_4 |= {"num_kv_shared_layers": 2}
OURS = "InfiniOps' fast path"


def save(folder, model_type="llama", **settings):
    config = transformers.AutoConfig.for_model(
        model_type, **SIZES, **(GROUPED if model_type != "gpt2" else {}), **settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def build(device, model_type="llama", config=None, dtype=None, **settings):
    """Every norm, bias and sink gets distinct values, so that using the wrong one changes the result."""
    shape = transformers.AutoConfig.for_model(model_type, **SIZES | GROUPED | settings)
    model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation="eager").eval()
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    model = model.to(device, dtype)
    if config is not None:
        return quantize_(model, config)
    join_projections_(model)
    return model


def reference(model, prompts=PROMPTS, count=12, seed=3, **settings):
    torch.manual_seed(seed)
    return model.generate(prompts.to(model.device), max_new_tokens=count, **{"do_sample": False} | settings)


def assert_greedy(model, tokens, prompts):
    """Each new token is the best one of the model's ordinary forward pass, or ties with it within rounding."""
    for row, prompt in zip(tokens, prompts, strict=True):
        new, unpadded = len(row) - len(prompt), row[int((prompt == 0).sum()) :]
        logits = model(unpadded[None]).logits[0, -new - 1 : -1]
        shortfall = logits.amax(dim=1) - logits.gather(1, row[-new:, None])[:, 0]
        assert shortfall.max() <= (0.05 if tokens.is_cuda else 0)


class Scores(list):
    """A logits processor that keeps each step's scores."""

    def __call__(self, input_ids, scores):
        self.append(scores.clone())
        return scores


def forcing(text):
    """A logits processor that leaves only the next token of `text`, so that near ties cannot make two runs diverge."""
    return lambda ids, scores: torch.zeros_like(scores).scatter(1, text[:, ids.shape[1], None].to(ids.device), 1)


def assert_has_the_logits_of(model, expected, prompts=PROMPTS, count=4, error=1e-4):
    """Compare `hf.generate` on the model with `expected.generate`, along the latter's text, and return that text."""
    output, scores = reference(expected, prompts, count, **WITH_LOGITS), Scores()
    tokens = hf.generate(model, prompts, count, logits_processor=[scores, forcing(output.sequences)])
    assert relative_error(torch.stack(scores), torch.stack(output.logits)) < max(error, 0.02 * tokens.is_cuda)
    return tokens.cpu()


@contextmanager
def prefill_sizes():
    """Give a list, which gets the number of tokens in each chunk that runs outside a graph."""
    sizes, prefill = [], Sequences.prefill
    with patch.object(
        Sequences, "prefill", lambda self, ids, *rest: sizes.append(len(ids)) or prefill(self, ids, *rest)
    ):
        yield sizes


def chunks_of_size(monkeypatch, tokens):
    monkeypatch.setattr("infiniops.models.forward.batch._CHUNK_TOKENS", {"cpu": tokens, "cuda": tokens})


def decoder_of(model):
    return _decoders[model]


def assert_generates_as_transformers(model, prompts=PROMPTS, count=10):
    tokens = hf.generate(model, prompts, count)
    if tokens.is_cuda:
        assert_greedy(model, tokens, prompts)
    else:
        assert torch.equal(tokens, model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=count))
