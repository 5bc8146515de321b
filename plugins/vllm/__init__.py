"""The entry point of the vLLM plug-in, installed as `infiniops_vllm`.

vLLM imports it in each of its processes, whether or not the plug-in is wanted. It lies outside `infiniops`, because
importing any module of that package loads the whole library and registers its operators.
"""

import os


def register() -> None:
    """Install the plug-in if INFINIOPS_VLLM is 1."""
    switch = os.environ.get("INFINIOPS_VLLM", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"INFINIOPS_VLLM must be 0 or 1, got {switch!r}")
    if switch == "1":
        from infiniops.vllm.plugin import install

        install()
