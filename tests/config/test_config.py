"""`QuantizationConfig`: its presets, files, patterns and pickles."""

import dataclasses
import io
import pickle

import pytest
import torch

from infiniops import QuantizationConfig, quantize_
from infiniops.config import SCHEMES

MIXED = QuantizationConfig(group_size=64, symmetric=True, ignore=["gate"], overrides={"*.down": "w8a8"})


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_has_a_preset(scheme):
    settings = {"group_size": -1, "symmetric": True} if scheme == "w8a16" else {}
    assert QuantizationConfig.load(scheme) == QuantizationConfig(scheme, **settings)


@pytest.mark.parametrize(("scheme", "own"), [("fp8a16", -1), ("mxfp4", 32), ("nvfp4", 16)])
def test_a_format_with_fixed_groups_takes_no_other_size(scheme, own):
    assert QuantizationConfig(scheme, own, symmetric=True).scheme == scheme
    with pytest.raises(ValueError, match=f"group_size=64 does not apply to {scheme}"):
        QuantizationConfig(scheme, 64)
    mixed = QuantizationConfig("w8a16", 64, overrides={"down": {"scheme": scheme}})
    assert mixed.for_layer("down") == QuantizationConfig(scheme)


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_a_saved_config_loads_equal(tmp_path, name):
    MIXED.save(tmp_path / name)
    assert QuantizationConfig.load(tmp_path / name) == MIXED


def test_a_config_is_frozen_hashable_and_pickles():
    with pytest.raises(dataclasses.FrozenInstanceError):
        MIXED.scheme = "w8a8"
    with pytest.raises(TypeError):
        MIXED.overrides["up"] = MIXED
    assert {pickle.loads(pickle.dumps(MIXED))} == {MIXED}


@pytest.mark.parametrize("config", [MIXED, QuantizationConfig("fp8"), QuantizationConfig()])
def test_a_pickle_records_only_the_public_class(config):
    """`torch.load` matches the classes that a user allows against the recorded path."""
    torch.save(config, file := io.BytesIO())
    file.seek(0)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(file) == ["infiniops.config.QuantizationConfig"]
    file.seek(0)
    with torch.serialization.safe_globals([QuantizationConfig]):
        loaded = torch.load(file)
    assert (loaded, loaded.names_scheme) == (config, config.names_scheme)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yml", '# mine\r\nscheme: W4A16 \r\ngroup_size: "64"\r\nsymmetric: "True"\r\nignore: gate\r\n'),
        ("a.JSON", '{\r\n\t"group_size": 64, "symmetric": true, "ignore": "gate", "kv_cache": null}'),
    ],
)
def test_a_file_loads_in_any_usual_encoding_and_style(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert QuantizationConfig.load(str(tmp_path / name)) == dataclasses.replace(MIXED, overrides=None)


@pytest.mark.parametrize(
    "text",
    [
        *(f"group_size: {size}" for size in ("64.0", "'64.0'", "064", "+64", "6.4e1", "' 64 '", "0x40")),
        *(f"group_size: 64\nsymmetric: {no}" for no in ("no", "'No'", "0", "OFF")),
        *(f"group_size: 64\nkv_cache: {none}" for none in ("off", "None", "''", "'null'")),
        *(f"{key}: 64" for key in ("Group_Size", "group-size", "group size")),
        "group_size: 64\nignore: ' lm_head '",
    ],
)
def test_values_load_in_any_usual_spelling(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    config = QuantizationConfig.load(tmp_path / "a.yaml")
    assert config == QuantizationConfig(group_size=64)
    assert type(config.group_size) is int


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("groupsize: 64", "unknown key 'groupsize'; did you mean 'group_size'"),
        ("scheme: w4a61", "did you mean 'w4a16'"),
        ("group_size: 100", "multiple of 16"),
        ("group_size: 32.5", "multiple of 16.*got 32.5"),
        ("group_size: .inf", "multiple of 16"),
        ("group_size: 1:4", "multiple of 16"),
        ("group_size: 32\nGroup-Size: 64", "'group_size' appears twice"),
        ("overrides:\n\tup: fp8", "line 2.*not tabs"),
        ("scheme:\xa0fp8\ngroup_size: 32", "no-break spaces"),
        ("symmetric: maybe", "symmetric"),
        ("scheme: w8a8\nscheme: w4a16", "'scheme' appears twice"),
        ("ignore: ['re:(']", "not a regular expression"),
        ("overrides: {up: {kv_cache: fp8}}", "overrides, 'up': .*belong at the top"),
        ("model_type: llama", "a model's config.*give its folder"),
        ("- w8a8", "expected keys with values"),
        ("", "expected keys with values"),
        ("scheme: !!python/name:os.getcwd", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, says):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.yaml: .*{says}"):
        QuantizationConfig.load(tmp_path / "bad.yaml")


def test_a_list_may_be_typed_without_brackets():
    assert QuantizationConfig(ignore="lm_head, *.gate").ignore == ("lm_head", "*.gate")
    assert QuantizationConfig(ignore=r"re:.*\d{1,2}").ignore == (r"re:.*\d{1,2}",)


def test_an_override_keeps_the_keys_that_it_leaves_out():
    config = QuantizationConfig(group_size=32, symmetric=True, overrides={"up": {"group_size": 64}})
    assert config.for_layer("up") == QuantizationConfig(group_size=64, symmetric=True)


def test_the_order_of_overrides_tells_configs_apart():
    pairs = [("up", "w8a8"), ("*", "fp8")]
    assert QuantizationConfig(overrides=dict(pairs)) != QuantizationConfig(overrides=dict(reversed(pairs)))


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_a_file_in_a_windows_code_page_is_refused_as_such(tmp_path, name):
    (tmp_path / name).write_text('{"ignore": "café"}', encoding="cp1252")
    with pytest.raises(ValueError, match=f"{name}: it is not plain text in UTF-8"):
        QuantizationConfig.load(tmp_path / name)


def test_an_unknown_preset_or_a_missing_file_is_named():
    with pytest.raises(ValueError, match="unknown preset 'w8a9'; did you mean 'w8a8'"):
        QuantizationConfig.load("w8a9")
    with pytest.raises(FileNotFoundError, match=r"missing\.yaml"):
        QuantizationConfig.load("missing.yaml")


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        *[(p, True) for p in ("model.layers.1.mlp.gate_proj", "gate_proj", "mlp.gate_proj", "*.1.*", "layers.1")],
        *[(p, True) for p in ("gate_*", r"re:.*\.1\.mlp", "re:model")],
        *[(p, False) for p in ("gate", "proj", "layers.11", "*.up_proj", "re:layers")],
    ],
)
def test_a_pattern_matches_a_name_its_last_parts_or_a_parent(pattern, ignored):
    assert (QuantizationConfig(ignore=pattern).for_layer("model.layers.1.mlp.gate_proj") is None) == ignored


@pytest.mark.parametrize("kv_cache", [None, "fp8", "int8"])
def test_the_cache_format_is_recorded_on_the_model(kv_cache):
    model = quantize_(torch.nn.Sequential(torch.nn.Linear(8, 8)), QuantizationConfig("w8a8", kv_cache=kv_cache))
    assert model.infiniops_kv_cache == kv_cache
