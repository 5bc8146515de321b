import re
from pathlib import Path

import pytest

from infiniops import QuantizationConfig

ROOT = Path(__file__).parents[1]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code):
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("text", examples("yaml"))
def test_config_examples_load(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert QuantizationConfig.load(tmp_path / "example.yaml").for_layer("model.layers.1.mlp.down_proj").scheme == "w8a8"
