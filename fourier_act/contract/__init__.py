"""What every call means, and what its arguments must be. docs/kernels.md describes it."""
