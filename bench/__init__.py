"""The benchmarks. Run them with `python -m bench`; docs/benchmarks.md describes the method."""

SUITES = (
    *("fourier", "catalogue", "gated", "fuse", "small", "neighbours", "sweep"),
    *("curves", "blocks", "tuning", "model", "study", "patched", "architectures", "peaks"),
)
GPU_SUITES = ("bandwidth", "llama")
# It names the one backend to time. As a variable, it reaches every process that a suite starts.
BACKEND_VARIABLE = "FOURIER_ACT_BENCH_BACKEND"

# Each is read once, as a process starts.
ENVIRONMENT = {
    # By default glibc trims its heap at random moments, and a contender pays the page faults.
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "1073741824",
    # No pool of compiler processes runs beside the timed code.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
