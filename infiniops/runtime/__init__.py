"""The path from an operator to a backend: discovery, dispatch, the plan cache, `torch.library` and graph capture."""
