"""Calls on tensors that stay in one place, of which many cost Python as little as one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from supple.accel.accelerator import Accelerator
    from supple.accel.program import Program


class Bound:
    """What `Compiled.bind` gives. Each call reads the same argument tensors, and writes over `results`.

    Ask `holds` once before each call: it runs the Python of the user's code. Once it is false, bind again.
    """

    def __init__(
        self, accelerator: "Accelerator", program: "Program", tensors: list[Tensor], holds: Callable[[], bool]
    ) -> None:
        self.accelerator, self.program, self.holds = accelerator, program, holds
        self.drawn, results = [Tensor.clone(example) for example in program.drawn], program.new_results()
        self.results = program.returned(iter(results))
        self.call, self._kept_alive = program.as_call(tensors + self.drawn + results)

    def __call__(self) -> None:
        Chain(self.accelerator, [self]).run()


class Chain:
    """Bound calls, one after another. All their random numbers are drawn first, in that order."""

    def __init__(self, accelerator: "Accelerator", calls: Sequence[Bound]) -> None:
        self.accelerator, self.calls, self.table = accelerator, list(calls), b"".join(call.call for call in calls)
        self.draws = [pair for call in calls for pair in zip(call.drawn, call.program.draws, strict=True)]
        if len({id(tensor) for tensor, _ in self.draws}) < len(self.draws):
            raise ValueError("A call that draws random numbers can stand in a chain only once. Bind it again.")

    def run(self) -> None:
        if self.calls:
            self.accelerator.wait()
            self._draw()
            program = self.calls[0].program
            team = self.accelerator.team_for(program)
            program.runtime.supple_run_all(team and team.handle, self.table, len(self.calls))

    def start(self) -> None:
        """They may go on, on another thread, until `Accelerator.wait`. Until then, leave their tensors alone."""
        if not self.calls or (team := self.accelerator.team_for(self.calls[0].program)) is None:
            return self.run()
        if self.draws:
            team.wait()
            self._draw()
        team.start(self.table, len(self.calls), self)

    def _draw(self) -> None:
        for tensor, fill in self.draws:
            fill(tensor)
