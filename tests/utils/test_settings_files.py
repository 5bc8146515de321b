"""Configs, suites and a model folder's JSON files: their limits, and the ways in which people write them."""

import json
import time
import tracemalloc

import pytest

from infiniops import QuantizationConfig
from infiniops.bench.cases.suite import load_suite
from infiniops.utils.settings_file import read_settings_file

READERS = pytest.mark.parametrize("read", [QuantizationConfig.load, load_suite], ids=["config", "suite"])
W8A8 = {"weights": {"strategy": "channel"}, "input_activations": {"dynamic": True}, "format": "int-quantized"}


def doubling(step):
    """Return a "billion laughs" file of 25 lines, each of which holds the one before it twice."""
    return "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {step.replace('X', f'*a{i}')}\n" for i in range(24))


def folder_with(settings, folder):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


PAST_A_LIMIT = {
    "large.yaml": ("#" * 2**20 + "\n", "larger than 1 MiB"),
    "deep.yaml": ("[" * 33 + "1" + "]" * 33, "nested more than 32 levels"),
    "deeper.yaml": ("- " * 5000, "nested more than 32 levels"),
    "deep.json": ("[" * 33 + "1" + "]" * 33, "nested more than 32 levels"),
    "deeper.json": ("[" * 10**5, "nested more than 32 levels"),
    "circle.yaml": ("overrides: &self {up: *self}", "nested more than 32 levels"),
    "aliases.yaml": (doubling("[X, X]"), "more than 100,000 values"),
    "merges.yaml": (doubling("{<<: [X, X]}"), "more than 100,000 values"),
    "flat.yaml": ("- a\n" * 2**18, "more than 100,000 values"),
    "flat.json": ("[" + "0," * 500_000 + "0]", "more than 500,000 values"),
    "twice.json": ('{"overrides": {"up": "fp8", "up": "w8a8"}}', "'up' appears twice"),
    "twice.yaml": ("<<: {scheme: fp8, scheme: w8a8}", "'scheme' appears twice"),
    "unsafe.yaml": ("!!python/object/apply:os.getcwd []", "could not determine a constructor"),
    "glob.yaml": ("ignore: *.gate", "line 1.*put quotes round a value that starts with"),
    "prose.yaml": ("word" * 1000, "expected keys with values"),
}


@READERS
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_refusal_is_short_and_names_the_file_and_the_cause(tmp_path, read, name):
    text, says = PAST_A_LIMIT[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=rf"{name}: .*{says}") as raised:
        read(str(tmp_path / name))
    assert len(str(raised.value)) < len(str(tmp_path)) + 300


@pytest.mark.parametrize(
    ("name", "start", "unit", "end", "says"),
    [
        ("a.yaml", "ignore: [", "a,", "]", "more than 100,000 values"),
        ("a.yaml", "group_size: 1", ":1", "", "group_size must be"),
        ("a.yaml", "ignore: re:", "(a)", "", "100,000 characters in all"),
        ("a.json", "[", "{},", "0]", "more than 500,000 values"),
        ("a.json", '{"scheme": "', "a", '"}', "unknown scheme"),
        ("a.json", '{"scheme": "\U0001f600', "a", '"}', "larger than 24 MiB, and not ASCII"),
    ],
)
def test_a_file_of_the_largest_size_gets_a_quick_answer(tmp_path, name, start, unit, end, says):
    size = 2**20 if name == "a.yaml" else 2**26
    (tmp_path / name).write_text(start + unit * ((size - 32) // len(unit)) + end, encoding="utf-8")

    def refuse():
        with pytest.raises(ValueError, match=says):
            QuantizationConfig.load(tmp_path / name)

    before = time.process_time()
    refuse()
    assert time.process_time() - before < 2
    tracemalloc.start()
    try:
        refuse()
        assert tracemalloc.get_traced_memory()[1] < 250e6
    finally:
        tracemalloc.stop()
        (tmp_path / name).unlink()


def test_too_many_overrides_or_expressions_are_refused():
    patterns = [f"re:{index}" for index in range(10_001)]
    with pytest.raises(ValueError, match="overrides may hold 10,000 patterns"):
        QuantizationConfig(overrides=dict.fromkeys(patterns, "fp8"))
    with pytest.raises(ValueError, match="ignore may hold 5,000 regular expressions"):
        QuantizationConfig(ignore=patterns)


@pytest.mark.parametrize("number", [float, str])
def test_a_checkpoints_numbers_and_flags_as_people_type_them(tmp_path, number):
    weights = {"num_bits": number(4), "group_size": number(32), "symmetric": "True", "type": "INT"}
    for settings in (
        {"quant_method": "GPTQ ", "bits": number(4), "group_size": number(32), "sym": "true", "lm_head": "false"},
        {"quant_method": "awq", "w_bit": number(4), "q_group_size": number(32), "zero_point": number(0)},
        {
            "config_groups": {"all": {"targets": "Linear", "weights": weights, "format": "pack-quantized"}},
            "ignore": "lm_head",
        },
    ):
        config = QuantizationConfig.load(folder_with(settings, tmp_path))
        assert config == QuantizationConfig(group_size=32, symmetric=True)
    blocks = {"quant_method": "fp8", "weight_block_size": [number(128)] * 2}
    assert QuantizationConfig.load(folder_with(blocks, tmp_path)).scheme == "fp8_block"


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_the_deepest_nesting_is_read(tmp_path, name):
    (tmp_path / name).write_text(text := "[" * 32 + "1" + "]" * 32)
    assert str(read_settings_file(tmp_path / name)) == text


def test_a_key_may_replace_a_merged_one(tmp_path):
    (tmp_path / "a.yaml").write_text("a: {b: &b {<<: {m: 1, n: 1}, m: 2}}\nc: {<<: *b, n: 3}")
    assert read_settings_file(tmp_path / "a.yaml") == {"a": {"b": {"m": 2, "n": 1}}, "c": {"m": 2, "n": 3}}


def test_a_suite_that_expands_to_a_billion_cases_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text(f"{{workloads: int8, m: &sizes {list(range(1, 1001))}, n: *sizes, k: *sizes}}")
    with pytest.raises(ValueError, match=r"a\.yaml: .*more than 100,000 cases"):
        load_suite(str(tmp_path / "a.yaml"))


@pytest.mark.parametrize("expression", ["(.*)*x", r"(\w+\.?)+x", "(?:a|.+?)*x", "a((.+)+){2}x", "(?=(.*.*)+x)"])
def test_an_expression_that_backtracks_catastrophically_is_refused(tmp_path, expression):
    pattern = f"re:{expression}"
    for keys in ({"ignore": pattern}, {"overrides": {pattern: "fp8"}}):
        with pytest.raises(ValueError, match="repeats a repeat"):
            QuantizationConfig(**keys)
    for settings in (
        {"config_groups": {"all": W8A8 | {"targets": [pattern]}}},
        {"quant_method": "gptq", "dynamic": {f"+:{expression}": {"group_size": 64}}},
    ):
        with pytest.raises(ValueError, match="repeats a repeat"):
            QuantizationConfig.load(folder_with(settings, tmp_path))


@pytest.mark.parametrize("expression", [r"(\w+\.)*gate$", r"model(\.\w+)+$", r"(.*\.)?gate", ".*layers.*(up|gate)"])
def test_an_ordinary_expression_is_accepted(expression):
    assert QuantizationConfig(ignore=f"re:{expression}").for_layer("model.layers.1.gate") is None


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"quantization_config": {"quant_method": "gptq", "sym": true, "sym": false}}', "'sym' appears twice"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 levels"),
        ('{"a": 1,}', "not valid JSON: .* line 1 column"),
    ],
)
def test_a_fault_in_a_models_json_is_named(tmp_path, text, says):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json: .*{says}"):
        QuantizationConfig.load(tmp_path)


def test_weights_under_a_configs_name_are_not_read(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match=r"config\.json: it is larger than 64 MiB"):
        QuantizationConfig.load(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        *({"quant_method": method, "modules_to_not_convert": "gate"} for method in ("awq", "fp8", "fbgemm_fp8")),
        {"config_groups": {"all": W8A8 | {"targets": "Linear"}}, "ignore": "gate"},
    ],
)
def test_one_name_may_stand_for_a_checkpoints_list(tmp_path, settings):
    config = QuantizationConfig.load(folder_with(settings, tmp_path))
    assert (config.for_layer("mlp.gate"), config.for_layer("attention.up")) == (None, config)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"quant_method": "gptq", "group_size": 32.5}, "group_size"),
        ({"quant_method": "gptq", "lm_head": "maybe"}, "lm_head"),
        ({"quant_method": "awq", "version": 1}, "version"),
        ({"quant_method": "awq", "modules_to_not_convert": [3]}, "modules_to_not_convert"),
        ({"config_groups": {"all": W8A8 | {"targets": "Linear", "weights": {"symmetric": 2}}}}, "symmetric"),
        ({"config_groups": {"all": W8A8 | {"targets": "Linear", "weights": {"num_bits": True}}}}, "num_bits"),
    ],
)
def test_a_checkpoints_setting_of_the_wrong_type_is_named(tmp_path, settings, key):
    with pytest.raises(ValueError, match=f"{key} must be"):
        QuantizationConfig.load(folder_with(settings, tmp_path))
