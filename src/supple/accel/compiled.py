"""A function with its programs: when one may run, when it is traced again, and when the function runs as it is."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from supple.accel.bound import Bound
from supple.accel.guard import Guard, is_users
from supple.system.garbage import collection_paused
from supple.system.machine import using_threads
from supple.system.tensors import leaves, map_tensors

if TYPE_CHECKING:
    from supple.accel.accelerator import Accelerator
    from supple.accel.program import Program
    from supple.accel.tape import Tape

MOST_RETRACES = 8  # after changes to Python's values; beyond, they are taken to change all the time
CALLS_FOR_A_RETRACE = 2000  # so many save more than a retrace costs, and so allow a further one
_KEEP_IN_TENSORS = "Keep what changes in tensors, change them in place, and use `torch.where` in place of `if`."


class Compiled:
    """A function that runs as C on the CPU, and as it is on any other device. Results carry no gradient."""

    def __init__(
        self,
        accelerator: "Accelerator",
        function: Callable[..., Any],
        what: str,
        module: nn.Module | None,
        takes_gradients: bool,
    ) -> None:
        self.accelerator, self.what, self.module, self.takes_gradients = accelerator, what, module, takes_gradients
        # Its owner holds this object, and may hold gigabytes, which should not wait for the collector of cycles.
        self.function: Any = weakref.WeakMethod(function) if inspect.ismethod(function) else lambda: function
        self.is_on = accelerator.enabled and accelerator.device.type == "cpu"
        self.programs: dict[Hashable, Program] = {}
        self.guard: Guard | None = None
        self.retraces, self.calls = 0, 0  # the calls since the last change
        self.refused: Tape | None = None  # which the user's code has just not repeated
        self.because: str | None = None  # why it has just been switched off

    @property
    def uses_pytorch(self) -> bool:
        return not self.is_on or not all(program.is_all_c for program in self.programs.values())

    def forget(self) -> None:
        """Some of the function's state has been replaced, and not changed in place."""
        self.programs, self.guard = {}, None

    def __call__(self, *arguments: Any) -> Any:
        tensors: list[Tensor] = []
        program = self._program(arguments, tensors) if self.is_on else None
        if program is None:
            return self._eagerly(arguments)
        return program.returned(iter(program.run(tensors, self._free_team(program))))

    def build(self, *arguments: Any) -> None:
        """Makes the program for a call of this form, and does not run it."""
        if self.is_on:
            self._program(arguments, [])

    def start(self, *arguments: Any) -> Any:
        """A call that may go on, on another thread, until `Accelerator.wait`. Only then do its results hold."""
        tensors: list[Tensor] = []
        program = self._program(arguments, tensors) if self.is_on else None
        if program is None:
            return self._eagerly(arguments)
        team = self.accelerator.team_for(program)
        if team is None or not program.can_start:
            self.accelerator.wait()
            return program.returned(iter(program.run(tensors, team)))
        return program.returned(iter(program.start(tensors, team)))

    def in_parts(self, count: int, *arguments: Any) -> Any:
        """For a function that treats rows alike and draws nothing: one program serves any `count` of equal parts.

        The user's code may not treat them alike, so on several parts a function that holds any runs as it is.
        """
        if self.is_on and self.module is not None and self.guard is None:
            self.guard = Guard(self.module, self.takes_gradients)
        if count == 1:
            return self(*arguments)
        if self.guard is not None and self.guard.has_user_code:
            return self._eagerly(arguments)
        tensors: list[Tensor] = []
        program = self._program(arguments, tensors, count) if self.is_on and count else None
        if program is None or not program.is_all_c or program.draws or program.tape:
            return self._eagerly(arguments)
        return program.returned(iter(program.run(tensors, self._free_team(program), count)))

    def on_arrays(self, *arguments: Any) -> Callable[[np.ndarray], np.ndarray | None] | None:
        """A call like the last at its cheapest: from an array for the first tensor, to one for the first result.

        It returns None once it is out of date.
        """
        tensors: list[Tensor] = []
        program = self._settled(arguments, tensors)
        return None if program is None or program.draws else program.on_arrays(tensors, self._while_current(program))

    def bind(self, *arguments: Any) -> Bound | None:
        """A call on these very tensors, which are dense. Nothing runs yet.

        It gives None until a call with arguments of this form has settled on a program that is all C.
        """
        tensors: list[Tensor] = []
        program = self._settled(arguments, tensors)
        if program is None or not all(tensor.is_contiguous() for tensor in leaves(arguments)):
            return None
        return Bound(self.accelerator, program, tensors, self._while_current(program))

    def _settled(self, arguments: tuple[Any, ...], tensors: list[Tensor]) -> "Program | None":
        program = self.programs.get(_form(arguments, tensors, 1)) if self.is_on else None
        return program if program and program.can_start and (not program.tape or program.tape.is_confirmed) else None

    def _while_current(self, program: "Program") -> Callable[[], bool]:
        programs = self.programs
        return lambda: self.programs is programs and self.is_on and self._is_unchanged() and self._repeats(program)

    def _free_team(self, program: "Program") -> Any:
        """A team would have to finish the started calls first."""
        return self.accelerator.team_for(program) if program.is_shared and not self.accelerator.in_flight else None

    def _eagerly(self, arguments: tuple[Any, ...]) -> Any:
        self.accelerator.wait()
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext(),
        ):
            result = self.function()(*arguments)
        if self.because is not None:  # only now, for an error in the function itself is no reason for a message
            because, self.because = self.because, None
            self.accelerator.fall_back(self.what, because)
        return result

    def _is_unchanged(self) -> bool:
        self.calls += 1
        if (guard := self.guard) is None or guard.holds():
            return True
        self._count_change()
        return False

    def _repeats(self, program: "Program") -> bool:
        if program.tape is None or program.tape.holds():
            return True
        self._count_change()
        self.refused = program.tape
        return False

    def _count_change(self) -> None:
        self.retraces, self.calls = max(self.retraces - self.calls // CALLS_FOR_A_RETRACE, 0) + 1, 0
        self.forget()

    def _program(self, arguments: tuple[Any, ...], tensors: list[Tensor], parts: int = 1) -> "Program | None":
        """The one for this call, for which the user's code has run once. It also fills `tensors`."""
        self._is_unchanged()
        form = _form(arguments, tensors, parts)
        program = self.programs.get(form)
        if program is not None and (program.tape is None or (program.tape.is_confirmed and self._repeats(program))):
            return program
        if not all(tensor.is_cpu for tensor in tensors):
            return None
        self.accelerator.wait()
        if self.accelerator.before_building is not None:
            self.accelerator.before_building()
        example = arguments if parts == 1 else map_tensors(lambda x: x[: len(x) // parts], arguments)
        if (program := self._build_or_fall_back(example, self.programs.get(form))) is not None:
            self.programs[form] = program
        return program

    def _build_or_fall_back(self, arguments: tuple[Any, ...], unconfirmed: "Program | None") -> "Program | None":
        from supple.accel.build import BuildError
        from supple.accel.ir import UntraceableError

        try:
            # PyTorch's other threads would spin on the compiler's cores.
            with collection_paused(), using_threads(1), torch.inference_mode(False):
                return self._build(arguments, unconfirmed)
        except BuildError as error:
            because = str(error)
        except UntraceableError as error:
            because = f"{error}. {_KEEP_IN_TENSORS}"
        except Warning:  # that the user has made an error
            raise
        except Exception as error:
            because = f"tracing it failed under PyTorch {torch.__version__} ({error!r:.200}). Try PyTorch 2.13."
        self.is_on, self.because = False, because
        self.forget()
        return None

    def _build(self, arguments: tuple[Any, ...], unconfirmed: "Program | None") -> "Program":
        """The user's code is traced at each call until two traces agree, so what never repeats runs once a call."""
        from supple.accel.build import toolchain, with_toolchain
        from supple.accel.ir import UntraceableError
        from supple.accel.program import Program
        from supple.accel.tape import Tape
        from supple.accel.trace import trace

        toolchain()
        function, refused, self.refused = self.function(), self.refused, None
        guard = self.guard or (None if self.module is None else Guard(self.module, self.takes_gradients))
        if guard is not None and guard.obstacle:
            raise UntraceableError(guard.obstacle)
        if self.retraces > MOST_RETRACES:
            raise UntraceableError("the Python values that it reads keep changing")
        tape = Tape(guard) if guard and (guard.has_user_code or is_users(function)) else None
        traced = trace(tape.listened(function) if tape and is_users(function) else function, arguments, tape)
        if tape is not None and not tape.finish():
            tape = None
        if tape and refused and tape.is_like(refused):  # it did something else once, and would do so again
            self.is_on, self.because = False, f"your code in it does not do the same at every call. {_KEEP_IN_TENSORS}"
        if unconfirmed and unconfirmed.tape and tape and tape.is_like(unconfirmed.tape):
            unconfirmed.tape.is_confirmed = True
            return unconfirmed
        self.retraces += unconfirmed is not None
        program = with_toolchain(partial(Program, traced, siblings=list(self.programs.values())))
        program.tape, self.guard = tape, guard
        if guard is not None:
            guard.check_in_c(program.runtime)
        return program


def _form(tree: Any, tensors: list[Tensor], parts: int) -> Hashable:
    """All of `tree` but its tensors' values. This is on every call's way, and so it is written for speed."""
    form: list[Any] = list(tree) if type(tree) is dict else []
    for part in tree.values() if type(tree) is dict else tree:
        if (kind := type(part)) is dict:
            form.append(_form(part, tensors, parts) if part else ())
        elif part is None or kind is bool:
            form.append(part)
        elif isinstance(part, Tensor):
            tensors.append(part.contiguous())
            form += part.shape if parts == 1 else (len(part) // parts, *part.shape[1:]), part.dtype, part.is_cpu
        else:
            form.append(_form(part, tensors, parts) if isinstance(part, (dict, tuple)) else part)
    return tuple(form)
