"""The operands, references and costs of the workloads."""
