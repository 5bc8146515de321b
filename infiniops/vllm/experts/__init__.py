"""Running the routed experts of vLLM's MoE layers on `moe`."""
