"""Each scheme's KL divergence from the float model, beside that of plain rounding: scripts/kl_divergence.py [MODEL]

Plain rounding is written out here, and shares nothing with the library: a float model whose weights and activations
are rounded to the same grid. The text is Python's own language reference, which needs no download.
"""

import sys
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn

import infiniops
from infiniops.config import SCHEMES

SEQUENCES, TOKENS = 16, 256


def to_int8(values: Tensor, dims: tuple[int, ...] = (-1,)) -> Tensor:
    scale = values.abs().amax(dims, keepdim=True).clamp(min=1e-30) / 127
    return (values / scale).round() * scale


def to_fp8(values: Tensor, dims: tuple[int, ...] = (-1,)) -> Tensor:
    scale = values.abs().amax(dims, keepdim=True).clamp(min=1e-30) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def to_int4(values: Tensor) -> Tensor:
    low, high = values.aminmax(dim=-1, keepdim=True)
    scale = (high - low).clamp(min=1e-30) / 15
    zero = (-low / scale).round().clamp(0, 15)
    return (((values / scale).round() + zero).clamp(0, 15) - zero) * scale


def to_e2m1(values: Tensor, scale: Tensor) -> Tensor:
    steps = values / scale.clamp(min=1e-30)
    spacing = 2 ** (steps.abs().clamp(1, 4).log2().floor() - 1)
    return ((steps / spacing).round() * spacing).clamp(-6, 6) * scale


def to_mxfp4(values: Tensor) -> Tensor:
    """The scale is that of the OCP's specification, which saturates values from 7 to 8."""
    return to_e2m1(values, 2 ** (values.abs().amax(-1, keepdim=True).log2().floor() - 2))


def to_nvfp4(weight: Tensor) -> Tensor:
    """The global scale is absmax / (6 * 448), as in ModelOpt and llm-compressor."""

    def block(values: Tensor) -> Tensor:
        scale = (values.abs().amax(-1, keepdim=True) / (6 * global_scale)).to(torch.float8_e4m3fn)
        return to_e2m1(values, scale.float() * global_scale)

    global_scale = weight.abs().max() / 2688
    return in_groups(block, weight, 16)


def in_groups(rounding, values: Tensor, size: int = 128) -> Tensor:
    return torch.cat([rounding(group) for group in values.split(size, -1)], -1)


def to_fp8_blocks(weight: Tensor) -> Tensor:
    return torch.cat([in_groups(partial(to_fp8, dims=(0, 1)), rows) for rows in weight.split(128)])


ROUNDINGS = {  # Each scheme has a rounding for the weights, and one for the activations.
    "w8a8": (to_int8, to_int8),
    "fp8": (to_fp8, to_fp8),
    "fp8_block": (to_fp8_blocks, partial(in_groups, to_fp8)),
    "w4a16": (partial(in_groups, to_int4), torch.clone),
    "w4a8": (partial(in_groups, to_int4), to_int8),
    "w8a16": (to_int8, torch.clone),
    "fp8a16": (to_fp8, torch.clone),
    "mxfp4": (partial(in_groups, to_mxfp4, size=32), torch.clone),
    "nvfp4": (to_nvfp4, torch.clone),
}


def rounded_plainly(name: str, scheme: str) -> nn.Module:
    model, (round_weight, round_input) = infiniops.hf.load(name, dtype=torch.float32), ROUNDINGS[scheme]
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = round_weight(layer.weight)
            layer.register_forward_pre_hook(lambda _, inputs: round_input(inputs[0]))
    return model


def log_probabilities(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids[None].to(model.device)).logits[0].log_softmax(-1)


def divergences(model: nn.Module, texts: Tensor, expected: list[Tensor]) -> Tensor:
    """Return the KL divergence of each sequence, in nats a token."""
    pairs = ((exact, log_probabilities(model, ids)) for ids, exact in zip(texts, expected, strict=True))
    return torch.stack([(exact.exp() * (exact - got)).sum(-1).mean() for exact, got in pairs])


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pages = [tokenizer(page, verbose=False).input_ids for page in dict.fromkeys(topics[key] for key in sorted(topics))]
    texts = torch.tensor([ids[:TOKENS] for ids in pages if len(ids) >= TOKENS][:SEQUENCES])
    original = infiniops.hf.load(name, dtype=torch.float32)
    expected = [log_probabilities(original, ids) for ids in texts]
    print("| scheme | InfiniOps | plain rounding | difference |\n|---|---|---|---|")
    for scheme in SCHEMES:
        ours = divergences(infiniops.hf.load(name, scheme, dtype=torch.float32), texts, expected)
        plain = divergences(rounded_plainly(name, scheme), texts, expected)
        gap, error = (ours - plain).mean(), (ours - plain).std() / len(texts) ** 0.5
        print(f"| `{scheme}` | {ours.mean():.4f} | {plain.mean():.4f} | {gap:+.4f} ± {error:.4f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
