"""A mistake in a plug-in is named, and spoils no other backend."""

import sys
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType

import pytest
import torch
from support import CPU

import infiniops
from infiniops.backend import PLAIN, TUNED, Backend, Implementation, Layout, Registry
from infiniops.runtime import discovery, dispatch

GROUP = "infiniops.backends"


def fill(call, operands, out):
    out.fill_(42)


def with_layouts(*names, reads=None):
    reader = Implementation(fill, lambda call: TUNED, layouts=(*names, PLAIN) if reads is None else reads)
    return Registry({"linear_w4": reader}, tuple(Layout(name, print, print) for name in names))


@pytest.fixture
def install(monkeypatch):
    entries = [*entry_points(group=GROUP)]

    def forget():
        for cached in (discovery.installed_backends, discovery.load_backend, dispatch.choose):
            cached.cache_clear()

    def install(registry, name="acme", target="acme:BACKEND", declines=lambda device: None):
        module = ModuleType(target.partition(":")[0])
        module.BACKEND, module.REGISTRY = Backend(module.__name__, declines), registry
        monkeypatch.setitem(sys.modules, module.__name__, module)
        entries.append(EntryPoint(name, target, GROUP))
        forget()

    monkeypatch.setattr(discovery, "entry_points", lambda group: entries)
    yield install
    forget()


def assert_refused(reason):
    x, weight = torch.ones(1, 32), infiniops.W4Weight.quantize(torch.ones(2, 32)).prepack()
    first, *lines = infiniops.explain(infiniops.linear_w4, x, weight).splitlines()
    assert first.endswith("runs on cpu")
    assert reason in next(line for line in lines if line.startswith("  acme: "))


@pytest.mark.parametrize(
    ("registry", "reason"),
    [
        ({"linear_w4": Implementation(fill)}, "acme.REGISTRY that is no Registry"),
        (Registry({"linear_w4a16": Implementation(fill)}), "unknown operator 'linear_w4a16'; did you mean 'linear_w4'"),
        (Registry({"linear_w4": fill}), "linear_w4 must be an Implementation, got <function fill"),
        (Registry({"linear_w4": Implementation(fill, TUNED)}), "the rank of linear_w4 must be a function, got 20"),
        (Registry({"linear_w4": Implementation(fill)}, options=["act-order"]), "options must be a set"),
        (Registry({}, Layout("tiles", print, print)), "layouts must be a tuple of Layouts"),
        (Registry({}, ("tiles",)), "layouts must be a tuple of Layouts"),
        (Registry({}, (Layout("tiles", print, print),)), "linear_w4 with layouts=('tiles', 'plain')"),
        (with_layouts("tiles", reads=(PLAIN,)), "linear_w4 with layouts=('tiles', 'plain')"),
        (with_layouts("tiles", reads="tiles"), "linear_w4 with layouts=('tiles', 'plain')"),
        (with_layouts("tiles", "tiles"), "each layout needs a name of its own"),
        (with_layouts(PLAIN), "each layout needs a name of its own"),
        (with_layouts("cpu_panels"), "the backend cpu already has a layout named 'cpu_panels'"),
    ],
)
def test_a_wrong_registry(install, registry, reason):
    install(registry)
    assert_refused(reason)


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"target": "acme"}, "has an entry point, acme, that is no Backend"),
        ({"target": "acme:REGISTRY"}, "has an entry point, acme:REGISTRY, that is no Backend"),
        ({"target": "acme:BACKNED"}, "has no attribute 'BACKNED'"),
        ({"declines": lambda device: device.kind != "xpu"}, "declines this device"),
    ],
)
def test_a_wrong_backend(install, mistake, reason):
    install(with_layouts(), **mistake)
    assert_refused(reason)


def test_of_two_plug_ins_with_one_layout_name_the_first_keeps_it(install):
    install(with_layouts("tiles"), "zeta", "zeta:BACKEND")
    install(with_layouts("tiles"))
    assert "the backend acme already has" in discovery.load_backend("zeta", CPU)
    assert "acme" in infiniops.available_backends("cpu")


def test_a_name_that_is_taken_hides_no_backend(install):
    install(with_layouts(), name="reference")
    x, weight = torch.ones(1, 32), infiniops.W4Weight.quantize(torch.zeros(1, 32))
    for name, result in (("reference", 0), ("reference@acme", 42)):
        with infiniops.use_backend(name):
            assert infiniops.linear_w4(x, weight) == result


def test_a_refusal_that_is_no_sentence_still_declines(install):
    install(Registry({"linear_w4": Implementation(fill, lambda call: TUNED, lambda call: True)}))
    assert_refused("True")
