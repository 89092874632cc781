"""One run of a forward on a stand-in for x."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fourier_act.contract import private
from fourier_act.fuser import special
from fourier_act.fuser.errors import CannotFuse, HasEffects, Misfit
from fourier_act.fuser.programs import Computation, X
from fourier_act.fuser.tape import Call, Held, Input, StandIn, Tape, are_aligned

Forward = Callable[[Tensor], Tensor]

_KEEPS_A_TENSOR = "it keeps a tensor from its forward"


class TapedCall(Tape):
    def __init__(self, forward: Forward, x: Input) -> None:
        super().__init__(x)
        self._failure: Exception | None = None
        self._is_over = False
        given = Held(X, x.dtype)
        try:
            output = self._checked(forward(self.stand_in(given, self.places)))
        finally:
            # A traceback that stayed here would hold the parameters' graph until a collection.
            self._failure, self._is_over = None, True
        if any(each() is not None for each in self.stand_ins):
            raise HasEffects(_KEEPS_A_TENSOR)
        self.dtype, self.is_input = output.dtype, output is given
        self.program = Computation(tuple(self.steps), output.value)
        # What x holds afterwards, if the forward changes it in place.
        self.input_afterwards = (
            None if given.value == X else Computation(self.program.steps, given.value)
        )

    def handle(self, call: Call) -> Any:
        if self._is_over:
            raise HasEffects(_KEEPS_A_TENSOR)
        try:
            return special.handle(self, call)
        except Exception as error:
            self._failure = self._failure or error
            raise

    def _checked(self, output: object) -> Held:
        if self._failure is not None:  # which the forward has caught
            raise self._failure
        if type(output) is not StandIn or output.tape is not self:
            raise CannotFuse(
                "it does not return one tensor that PyTorch's operators compute from its input"
            )
        if not are_aligned(output.places, self.places):
            raise Misfit("its output has another shape or order than its input")
        if not output.held.dtype.is_floating_point:
            raise CannotFuse(f"its output is {output.held.dtype}")
        if [private.version(each) for each in self.columns] != self.versions:
            raise CannotFuse("it changes a tensor in place after using it")
        return output.held
