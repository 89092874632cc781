"""`fourier-act info`: what is installed, and which backends run on this machine."""

import argparse
import platform
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch

import fourier_act
from fourier_act import backends
from fourier_act.cli.common import CommandError, Commands, print_table

_PACKAGES = ("triton", "numpy", "scipy", "transformers", "timm", "peft")
_FAILED = "FAILED"


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    summary = "show versions, and check each backend against the plain formula"
    return commands.add_parser("info", help=summary, description=summary)


def run(options: argparse.Namespace) -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    sections = {
        "Versions": _versions(),
        "Backends": [(name, _or_failure(_status, name)) for name in backends.BACKENDS],
        "Devices": [(device, _or_failure(_describe, device)) for device in ("cpu", *gpus)],
    }
    for title, rows in sections.items():
        print(title)
        print_table(rows, indent="  ")
    if any(text.startswith(_FAILED) for rows in sections.values() for _, text in rows):
        raise CommandError(f"this installation does not work: see {_FAILED} above")


def _versions() -> list[tuple[str, str]]:
    return [
        ("fourier-act", f"{fourier_act.__version__}, in {Path(fourier_act.__file__).parent}"),
        ("python", f"{platform.python_version()}, on {platform.system()} {platform.machine()}"),
        ("torch", torch.__version__),
        *((package, _installed_version(package)) for package in _PACKAGES),
    ]


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _or_failure(report: Callable[[str], str], name: str) -> str:
    """One broken part must not hide the state of the others."""
    try:
        return report(name)
    except Exception as error:
        return f"{_FAILED}: {type(error).__name__}: {' '.join(str(error).split())}"


def _status(name: str) -> str:
    on_gpu = name in backends.PREFERRED["cuda"]
    try:
        backends.load(name, "cuda:0" if on_gpu else "cpu")
    except backends.BackendUnavailable as error:
        return f"unavailable: {error.__cause__ or error}"
    # Without a GPU, only Triton's interpreter gets this far, and it takes CPU tensors too.
    device = "cuda:0" if on_gpu and torch.cuda.is_available() else "cpu"
    if wrong := _wrong_results(name, device):
        return f"{_FAILED}: it differs from the plain formula in {', '.join(wrong)}"
    if name == "cpu":
        from fourier_act.backends.cpu import instruction_set, instruction_sets

        others = ", ".join(instruction_sets())
        return f"works, instruction set {instruction_set()} (this machine runs {others})"
    if name == "triton":
        from fourier_act_triton.runtime import INTERPRETED

        return "works, in Triton's slow interpreter" if INTERPRETED else "works"
    return "works"


def _wrong_results(backend: str, device: str) -> list[str]:
    """Of a forward and a backward pass, beside a formula that shares no code with the library."""
    start = [0.7, -0.6, 0.3, 1.0, -0.5]
    x = torch.linspace(-4, 5, 203, dtype=torch.float64, requires_grad=True)
    grad = torch.linspace(0.5, 1.5, len(x), dtype=torch.float64)
    coefficients = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    terms = [torch.ones_like(x), x.cos(), (2 * x).cos(), x.sin(), (2 * x).sin()]
    value = coefficients @ torch.stack(terms)
    expected = (value, *torch.autograd.grad(value, (x, coefficients), grad))

    module = fourier_act.FourierActivation(init=start, device=device)
    x = x.detach().to(device, torch.float32).requires_grad_()
    with fourier_act.use_backend(backend):
        value = module(x)
        found = (value, *torch.autograd.grad(value, (x, module.coefficients), grad.to(x)))
    names = ("the output", "the input's gradient", "the coefficients' gradient")
    return [
        name
        for name, ours, exact in zip(names, found, expected, strict=True)
        if not torch.allclose(ours.to(exact), exact, rtol=1e-4, atol=1e-4)
    ]


def _describe(device: str) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The reasons are printed instead.
        backend = backends.backend_for(device)
    if device == "cpu":
        return f"{torch.get_num_threads()} thread(s); runs the {backend} backend"
    gpu = torch.cuda.get_device_properties(device)
    text = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}; runs the {backend} backend"
    reasons = "; and ".join(_passed_over(device))
    return f"{text}, because {reasons}" if reasons else text


def _passed_over(gpu: str) -> Iterator[str]:
    """Why each backend that comes before this GPU's own does not load there."""
    for name in backends.PREFERRED["cuda"]:
        try:
            backends.load(name, gpu)
        except backends.BackendUnavailable as reason:
            yield str(reason)
        else:
            return
