"""The vLLM plug-in: kernels for linear layers, experts and attention. Only `infiniops_vllm` imports it."""
