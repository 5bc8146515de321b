"""One file for each family that has a fused pass. A family that needs no code is only a row of the registry."""
