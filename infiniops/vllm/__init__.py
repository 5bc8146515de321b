"""The vLLM plug-in: linear kernel classes that vLLM prefers to its own. Only `infiniops_vllm` imports it."""
