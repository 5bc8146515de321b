"""A parser turns a checkpoint's settings into each layer's scheme, with no tensors."""

import pytest
from packers import AWQ, DOWN, FORMATS, GPT_OSS, GPTQ

from infiniops.config import LayerNames, LayerScheme
from infiniops.config.parsers import PARSERS, parse
from infiniops.config.parsers.compressed_tensors import write_settings

LAYER = LayerNames(DOWN, DOWN, "Linear")


def test_the_test_formats_cover_every_parser():
    assert {settings["quant_method"] for _, _, settings in FORMATS.values()} | {
        GPT_OSS["quant_method"]
    } == PARSERS.keys()


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        (AWQ, LayerScheme("w4a16", "group", 64, symmetric=False, layout="awq")),
        (
            GPTQ | {"desc_act": True, "format": "gptq_v2"},
            LayerScheme("w4a16", "group", 128, False, True, layout="gptq_v2"),
        ),
        (GPTQ | {"dynamic": {".*down": {"group_size": -1, "sym": True}}}, LayerScheme("w4a16", layout="gptq")),
        (FORMATS["gptq-old"][2], LayerScheme("w4a16", "group", None, layout="gptq")),
        (FORMATS["ct-int8-static-asymmetric"][2], LayerScheme("w8a8", static_input=True, symmetric_input=False)),
        (FORMATS["fp8-inverse-block"][2], LayerScheme("fp8_block", "block", inverse_scale=True, layout="fp8")),
        (FORMATS["modelopt-static"][2], LayerScheme("fp8", "tensor", static_input=True, layout="plain_fp8")),
        (FORMATS["fbgemm"][2], LayerScheme("fp8", input_limit=6.0, layout="plain_fp8")),
    ],
)
def test_settings_give_a_layers_scheme(settings, scheme):
    assert parse(settings, {}).scheme_of(LAYER) == scheme


@pytest.mark.parametrize("format", [format for format in FORMATS if format.startswith("ct-")])
def test_written_settings_parse_to_the_same_scheme(format):
    scheme = parse(FORMATS[format][2], {}).scheme_of(LAYER)
    assert parse(write_settings({DOWN: scheme}, [], None, None), {}).scheme_of(LAYER) == scheme
