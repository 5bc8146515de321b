"""Reading the cases of a suite."""

from collections.abc import Iterator, Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from itertools import islice, product
from pathlib import Path
from typing import Any

from ...formats.schemes import FORMATS
from ...utils.messages import brief, unknown
from ...utils.settings_file import read_settings_file
from .workloads import DIMENSIONS, Case, find_workload

MOST_CASES = 100_000


def built_in_suites() -> dict[str, Traversable]:
    found = sorted(files("infiniops_configs.suites").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): file for file in found if file.name.endswith(".yaml")}


def load_suite(source: str) -> list[Case]:
    """Read a built-in suite by its name, or a YAML or JSON file."""
    suites, path = built_in_suites(), Path(source).expanduser()
    if source not in suites and not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise FileNotFoundError(f"there is no suite file {path}")
        raise ValueError(unknown("suite", source, suites))
    try:
        sections = _listed("a suite", read_settings_file(suites.get(source, path)))
        cases = list(islice((case for section in sections for case in _cases(section)), MOST_CASES + 1))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None
    if len(cases) > MOST_CASES:
        raise ValueError(f"{source}: its sizes cross to more than {MOST_CASES:,} cases")
    return list(dict.fromkeys(cases))


def crossed(workload: str, sizes: Mapping[str, Any]) -> Iterator[Case]:
    """Yield a case for each combination of the sizes, which may be lists. A `scheme` that is left out means all."""
    if "scheme" in find_workload(workload).dimensions:
        sizes = {"scheme": list(FORMATS), **sizes}
    for combination in product(*(_listed(name, each) for name, each in sizes.items())):
        yield Case.of(workload, dict(zip(sizes, combination, strict=True)))


def _cases(section: object) -> Iterator[Case]:
    common = _keys(section, ("workloads", "shapes", *DIMENSIONS))
    workloads = _listed("workloads", common.pop("workloads", None))
    used = {name for workload in workloads for name in find_workload(workload).dimensions}
    shapes = [_keys(shape, DIMENSIONS) for shape in _listed("shapes", common.pop("shapes", {}))]
    for workload, shape in product(workloads, shapes):
        if twice := sorted(shape.keys() & common.keys()):
            raise ValueError(f"{twice[0]} is given both in shapes and beside it")
        if unused := sorted({*shape, *common} - used):
            raise ValueError(f"{unused[0]} is not a dimension of {' or '.join(workloads)}")
        yield from crossed(workload, shape | common)


def _keys(value: object, valid: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected keys with values, such as 'm: 16', got {brief(value)}")
    for key in value:
        if key not in valid:
            raise ValueError(unknown("key", key, valid))
    return dict(value)


def _listed(what: str, value: Any) -> list[Any]:
    if value is None or value == []:
        raise ValueError(f"{what} must not be missing or empty")
    return value if isinstance(value, list) else [value]
