"""The device under test, and the facts that every result names."""

import datetime
import math
import os
import platform
import re
import warnings
from contextlib import suppress
from functools import cache
from importlib import metadata

import cpuinfo  # type: ignore[import-untyped]
import torch

import fourier_act as fa
from bench import BACKEND_VARIABLE
from fourier_act import backends
from fourier_act.backends import cpu
from fourier_act.ops.blocks import onednn

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", torch.cuda.current_device()) if GPU else torch.device("cpu")
if _only := os.environ.get(BACKEND_VARIABLE):
    backends.PREFERRED[DEVICE.type] = (_only,)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
TOKENS, WIDTH = 197, 768
# Without instructions for it, a bfloat16 matrix product is ten times slower, and hides all else.
PRODUCT_DTYPES = DTYPES
if not (GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
    PRODUCT_DTYPES = {"float32": torch.float32}


def _batch() -> int:
    """On a GPU, enough to overflow the L2 cache and to hide the launches, in 16 bits too."""
    if not GPU:
        return 8
    cached = torch.cuda.get_device_properties(DEVICE).L2_cache_size / (2 * TOKENS * WIDTH)
    return max(512, math.ceil(2 * cached))


BATCH = _batch()
SHAPE = (BATCH, TOKENS, WIDTH)


def takes_onednn(dtype: torch.dtype) -> bool:
    """Whether the blocks have a faster matrix product than PyTorch's default."""
    return not GPU and dtype == torch.float32 and onednn.IS_FASTER


def _processor() -> str:
    """With its family and model, since a cloud gives several generations one name."""
    found = cpuinfo.get_cpu_info()
    details = [f"{key} {found[key]}" for key in ("family", "model") if key in found]
    return ", ".join([found.get("brand_raw") or platform.machine(), *details])


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


@cache
def fused_backends() -> tuple[str, ...]:
    """Those that load for this device, the default first. There is at least one."""
    loaded, reasons = [], []
    for name in backends.PREFERRED[DEVICE.type]:
        try:
            loaded.append(backends.load(name, DEVICE).name)
        except fa.BackendUnavailable as reason:
            reasons.append(str(reason))
    if not loaded:
        raise fa.BackendUnavailable("; ".join(reasons))
    for message in reasons:
        warnings.warn(f"not timed, because {message}", stacklevel=2)
    return tuple(loaded)


@cache
def facts() -> dict[str, str]:
    processor = _processor()
    versions = {"fourier-act": fa.__version__, "torch": torch.__version__}
    if GPU:
        hardware = torch.cuda.get_device_name(DEVICE)
        instruction_set = "sm_{}{}".format(*torch.cuda.get_device_capability(DEVICE))
        versions["CUDA"] = str(torch.version.cuda)
        if "triton" in fused_backends():
            versions["Triton"] = metadata.version("triton")
        with suppress(metadata.PackageNotFoundError):
            versions["Liger-Kernel"] = metadata.version("liger-kernel")
    else:
        hardware, instruction_set = processor, cpu.instruction_set()
    versions["Python"] = platform.python_version()
    allocator = ("MALLOC_", "THP_MEM_ALLOC_ENABLE")
    return {
        "hardware": hardware,
        **({"host": processor} if GPU else {}),
        "instruction set": instruction_set,
        "threads": str(torch.get_num_threads()),
        "backend": ", ".join(fused_backends()),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "system": f"{platform.system()} {platform.machine()}",
        "environment": " ".join(
            f"{name}={value}" for name, value in os.environ.items() if name.startswith(allocator)
        ),
        "date": datetime.date.today().isoformat(),
    }


def folder_name() -> str:
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\(.*?\)", "", facts()["hardware"].lower())))
