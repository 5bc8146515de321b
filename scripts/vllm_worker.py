"""What `benchmark_vllm.py` runs inside vLLM's worker. Importing this module replaces the loader of dummy weights."""

import time
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class Extension:
    """vLLM's worker imports this module, and gains these methods, if this class is named as its extension."""

    def start_tracing(self) -> None:
        self.tracer = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.tracer.start()

    def gpu_seconds(self) -> float:
        """Stop tracing, and return how long the GPU was busy. A gap of 10 µs or more is a wait for the host."""
        torch.cuda.synchronize()
        self.tracer.stop()
        events = self.tracer.profiler.kineto_results.events()
        spans = sorted((each.start_ns(), each.end_ns()) for each in events if each.device_type().name == "CUDA")
        busy, reached = 0, 0
        for start, end in spans:
            busy += max(end - (reached if start - reached < 10_000 else start), 0)
            reached = max(reached, end)
        return busy / 1e9


@register_model_loader("dummy")
class RandomLoader(DummyModelLoader):
    def load_model(self, vllm_config: Any, *arguments: Any, **named: Any) -> Any:
        """Half of an engine's start comes before its weights take memory, so it waits for its round only here."""
        while Path(vllm_config.model_config.model, "wait").exists():
            time.sleep(0.2)
        return super().load_model(vllm_config, *arguments, **named)

    def load_weights(self, model: Any, model_config: Any) -> None:
        """vLLM leaves codes zero or unset, and its tiny routers and norms would send every token to the same experts.

        This runs before any kernel rearranges the weights, so both engines get the same model. Float scales keep
        vLLM's small values of either sign. Each token then stays near its own embedding, which spreads the routing.
        """
        super().load_weights(model, model_config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            values = parameter.data
            if values.dtype == torch.uint8 and name.endswith("_scale"):
                values.random_(117, 120)  # These are MXFP4's exponents, with a bias of 127.
            elif values.dtype == torch.uint8 or name.endswith("weight_packed"):
                values.view(torch.uint8).random_()
            elif values.dtype == torch.float8_e4m3fn:
                values.copy_(torch.empty_like(values, dtype=torch.bfloat16).normal_(std=4))
            elif "norm" in name:
                values.fill_(1)
            elif "embed" in name:
                values.normal_()
            elif name.endswith(("lm_head.weight", ".gate.weight", "router.weight")):
                values.normal_(std=0.02)
