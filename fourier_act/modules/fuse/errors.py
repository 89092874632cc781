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
