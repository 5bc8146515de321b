"""Loading holds little more than the quantized model, on the host and on the GPU."""

from itertools import chain

import packers
import pytest
import torch
from packers import (
    checkpoint,
)
from torch.overrides import TorchFunctionMode

from infiniops import QuantizationConfig, hf


class FloatSizes(TorchFunctionMode):
    """The number of elements in each float tensor's storage."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_meta:
            self.seen.add(result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_the_host_never_holds_a_quantized_layer_in_floating_point(tmp_path):
    checkpoint(tmp_path, "awq", intermediate_size=2048)
    with FloatSizes() as sizes:
        hf.load(tmp_path, device="cpu")
    assert 0 < max(sizes.seen) < 2048 * 128


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "fp8_block"])
def test_the_gpu_holds_at_most_the_quantized_model_and_2_gb(tmp_path, scheme):
    """Llama-3-8B's widths, with its head quantized too. The float layers alone would pass the bound."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    with torch.device("cuda"):
        packers.float_model(**sizes, num_hidden_layers=8, dtype="bfloat16").save_pretrained(tmp_path / "float")
    for source, config in ((tmp_path / "float", QuantizationConfig(scheme, ignore=())), (tmp_path / "saved", None)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = hf.load(source, config, device="cuda")
        size = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        assert torch.cuda.max_memory_allocated() - before <= size + 2e9
        if config:
            hf.save(model, tmp_path / "saved")
        del model
    for path in tmp_path.glob("*/*.safetensors"):  # pytest keeps its folders, and these are large.
        path.unlink()
