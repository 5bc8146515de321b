"""What the tests of `hf.load` and `hf.save` share."""

import torch
from packers import IDS, float_model
from support import relative_error

from infiniops import hf
from infiniops.nn import QuantizedLinear


def source(tmp_path, model_type="qwen2", **settings):
    """Save a float model with biases, a tied head, and sizes that leave short last groups and blocks."""
    sizes = {"hidden_size": 192} | ({} if model_type == "gpt2" else {"intermediate_size": 300})
    float_model(model_type, **sizes, tie_word_embeddings=True, **settings).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def weights(model):
    return {name: each.dequantize().cpu() for name, each in model.named_modules() if isinstance(each, QuantizedLinear)}


def assert_round_trip(model, folder, **options):
    hf.save(model, folder, **options)
    loaded = hf.load(folder, device=model.device, dtype=model.dtype)
    torch.testing.assert_close(weights(loaded), weights(model), rtol=0, atol=0)
    assert relative_error(loaded(IDS.to(model.device)).logits, model(IDS.to(model.device)).logits.cpu()) < 1e-5
    return loaded


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
