"""Tools that take a `transformers` model run on one from `from_pretrained` with an `InfiniOpsConfig`."""

import pytest
import tokenizers
import torch
import transformers
from tiny_models import OURS, PROMPTS, SIZES, save

from infiniops import hf
from infiniops.nn import LinearW4

TEXT = "w5 w17 w80 w3"
IDS = torch.tensor([[5, 17, 80, 3]])


@pytest.fixture
def folder(tmp_path):
    vocabulary = {f"w{index}": index for index in range(SIZES["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(save(tmp_path))
    return tmp_path


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=hf.InfiniOpsConfig("w4a16"))


def greedy(model, ids, count=6):
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :].tolist()


def words(ids):
    return [f"w{each}" for each in ids if each]


def test_pipeline(model, folder):
    options = {"model_kwargs": {"quantization_config": hf.InfiniOpsConfig("w4a16")}, "device": "cpu"}
    by_name = transformers.pipeline("text-generation", str(folder), **options)
    assert type(by_name.model.model.layers[0].mlp.up_proj) is LinearW4
    by_model = transformers.pipeline("text-generation", model, tokenizer=str(folder), device="cpu")
    by_name.save_pretrained(saved := folder / "by name")
    options["model_kwargs"] = {"quantization_config": hf.InfiniOpsConfig()}
    for pipeline in (by_name, transformers.pipeline("text-generation", str(saved), **options), by_model):
        [answer] = pipeline(TEXT, max_new_tokens=6, do_sample=False, return_full_text=False)
        assert answer["generated_text"].split() == words(greedy(model, IDS))
    pipeline.save_pretrained(folder / "saved")
    assert greedy(hf.load(folder / "saved", device="cpu"), IDS) == greedy(model, IDS)


def test_hf_generate_takes_its_own_loop(model, which_loop):
    tokens = hf.generate(model, PROMPTS, 8)
    assert OURS in which_loop()
    assert torch.equal(tokens, model.generate(PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=8))


def test_generate_batch(model):
    prompts = [[5, 17, 80, 3, 44, 9], [61, 2, 30]]
    expected = [greedy(model, torch.tensor([each])) for each in prompts]
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        progress_bar=False,
    )
    assert [each.generated_tokens for each in results.values()] == expected


@pytest.mark.integration
def test_lm_eval(model, folder):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), batch_size=2)
    [(score, _)] = harness.loglikelihood([Instance("loglikelihood", {}, ("w5 w17", " w80 w3"), 0)])
    expected = model(IDS).logits[0, 1:3].log_softmax(-1).gather(1, IDS[0, 2:, None]).sum()
    assert score == pytest.approx(float(expected), abs=1e-4)
    request = Instance("generate_until", {}, (TEXT, {"until": ["never"], "max_gen_toks": 6}), 0)
    generated = greedy(model, IDS)
    assert harness.generate_until([request])[0].split() == words(generated[: [*generated, 0].index(0)])
