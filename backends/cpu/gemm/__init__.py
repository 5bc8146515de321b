"""The GEMMs: one frame, which each weight format completes with the way to decode its codes."""
