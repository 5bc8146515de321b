"""Writing under `torch.compile` to inputs that are views of one tensor, such as `pool[layer, :, 0]` and `[..., 1]`.

AOTAutograd replaces written inputs that may overlap by their base, and takes the views again at the offsets that it
traced. Dynamo has no guard on an offset, so every later call would write where the first did (PyTorch 2.11 to 2.13).
No public API reaches a graph's inputs. Importing this module imports Dynamo, so only traced code does.
"""

from functools import partial
from itertools import combinations
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch.fx import GraphModule

from ..utils.storage import with_own_storage

_followed: WeakSet[UntypedStorage] = WeakSet()
"""Storages that already have a finalizer, as a model writes to one pool many times. They are fake, so each belongs to
one graph."""


def follow_offset(written: Tensor) -> None:
    """Make the graph that is being traced write wherever `written` lies in each call."""
    comptime(_defer_to_end_of_trace)


def _defer_to_end_of_trace(context: ComptimeContext) -> None:
    """Defer `_resolve_aliasing` to the end of tracing, when all of the graph's inputs are known."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    written: Any = context.get_local("written").as_fake()
    if (storage := written.untyped_storage()) not in _followed:
        _followed.add(storage)
        output.add_graph_finalizer(partial(_resolve_aliasing, output, storage))


def _resolve_aliasing(output: Any, storage: UntypedStorage, module: GraphModule) -> None:
    """Make the graph right for every offset of the inputs that share `storage`.

    Views with no common element are compiled as separate tensors, so that one graph serves every offset. Views that
    overlap or require gradients get a guard on their offsets, and so a graph for each offset.
    """
    inputs = [each for each in output.graphargs if getattr(each.fake_tensor, "layout", None) == torch.strided]
    views = [each for each in inputs if each.fake_tensor.untyped_storage() is storage]
    if len(views) < 2:
        return
    pairs = combinations([_footprint(view.example) for view in views], 2)
    if any(view.example.requires_grad for view in views) or any(np.shares_memory(*pair) for pair in pairs):
        for view in views:
            if isinstance(view.fake_tensor.storage_offset(), int):  # A symbolic one is an input of the graph.
                offset = TensorPropertySource(view.source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        _label(module, f"views at {[view.fake_tensor.storage_offset() for view in views]}")
        return
    contexts = output.tracing_context.tensor_to_context
    for view in views:
        separate = with_own_storage(view.example)
        contexts[separate], view._example = contexts[view.example], separate
    _label(module, "separate views")


def _label(module: GraphModule, label: str) -> None:
    """Put `label` in the graph's code, as the compiler's cache keys hold the code but neither offsets nor aliasing."""
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(torch._assert, (True, label))
    module.recompile()


def _footprint(view: Tensor) -> NDArray[np.uint8]:
    """Return an array over the view's bytes, so that NumPy can test for overlap. It must not be read."""
    strides = [stride * view.itemsize for stride in view.stride()]
    interface = {"shape": (*view.shape, view.itemsize), "strides": (*strides, 1), "data": (view.data_ptr(), True)}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": "|u1", "version": 3}))
