"""The parts of scripts/gpu_check.py. They import only the standard library."""
