"""What to time: the table of workloads, the suites that give their shapes, and selections from a suite."""
