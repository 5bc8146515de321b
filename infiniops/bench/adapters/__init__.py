"""How each other library solves a problem. Operands are converted in `enter`, so that only its kernel is timed."""
