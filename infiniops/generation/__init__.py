"""Text generation: our token loop, its sampling and recorded steps, and the fallback to `model.generate`."""
