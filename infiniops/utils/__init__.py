"""Integer arithmetic, argument checks, error messages and settings files."""
