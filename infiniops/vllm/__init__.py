"""The vLLM plug-in: kernels for linear layers and experts. Only `infiniops_vllm` imports it."""
