"""The format and the operator of docs/extending.md work, given only the table rows that the page asks for."""

import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/extending.md"
FORMAT_ROW = """
import infiniops
infiniops.formats.schemes.FORMATS["w6a16"] = Int6Weight
"""
EXPORT = "infiniops.relu_squared = infiniops.nn.functional.relu_squared = relu_squared"
CHECKS = """
from infiniops.backend import Implementation
from infiniops.conformance import check_case
from infiniops_backends.cpu.reference import REGISTRY

REGISTRY.implementations["relu_squared"] = Implementation(relu_squared_reference)
for seed in range(30):
    check_case("relu_squared", seed, "reference", "cpu")
    check_case("linear", seed, "reference", "cpu")
x = torch.tensor([-2.0, 3.0])
assert torch.compile(infiniops.relu_squared, backend="aot_eager", fullgraph=True)(x).tolist() == [0, 9]

model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(3, 64)
expected = model(x)
assert infiniops.quantize_(model, "w6a16")[0].scheme == "w6a16"
assert (model(x) - expected).norm() < 0.03 * expected.norm()
halves = [model[0].shard(1, rank, 2)(half) for rank, half in enumerate(x.chunk(2, dim=1))]
torch.testing.assert_close(sum(halves), model(x))
"""


def test_the_examples_work():
    """They fill the library's tables, so they get a process of their own."""
    weight_format, operator, *rest = re.findall(r"```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    code = "\n".join([weight_format, FORMAT_ROW, operator, EXPORT, *rest, CHECKS])
    subprocess.run([sys.executable, "-c", code], check=True)
