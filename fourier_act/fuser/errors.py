"""Why a module cannot be fused."""


class CannotFuse(ValueError):
    """`reason` is a clause about the module, such as "it calls mean, which no kernel has"."""

    def __init__(self, reason: str, module: str = "the module") -> None:
        super().__init__(reason, module)
        self.reason, self.module = reason, module

    def __str__(self) -> str:
        return f"{self.module} cannot be fused: {self.reason}"


class Misfit(CannotFuse):
    """The input's shape or dtype is the cause, and another may do."""


class HasEffects(CannotFuse):
    """A forward may run twice in one call, so it must do nothing but give its result."""


def no_kernel_has(name: str) -> CannotFuse:
    if name in ("bool", "item", "int", "tolist", "numpy", "array"):
        return CannotFuse(f"it reads its input's values into Python, with {name}")
    return CannotFuse(f"it calls {name}, which is not among the operators that kernels have")
