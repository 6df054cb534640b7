"""`supple.Robot`. It only describes: MuJoCo is imported, and the file is read, when something needs them."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from supple.config.tree import Tree
from supple.envs.described import WALK, Description
from supple.errors import SettingError, import_extra, suggest
from supple.robots.ranges import NOMINAL, Ranges, read_ranges

if TYPE_CHECKING:
    import mujoco

    from supple.envs.adapter import Adapter
    from supple.robots.env import RobotEnv
    from supple.robots.task import Task
    from supple.robots.workshop import Workshop

Function = Callable[..., Any]
Vary = Mapping[str, Any] | Function | bool | None


class Robot(Description):
    """A robot's MJCF file and a task for it. Give it to `Agent`, `check`, `evaluate` or `tune` as the environment.

    Its actions are the actuators' controls, within their `ctrlrange`. The functions serve many copies at once: `sim`
    is a `mujoco.batch.Batch`, whose arrays lead with the copies, as in `sim.qpos[:, 0]` or `sim.body("hand").xpos`.

    Args:
        file: The path of the MJCF file.
        reward: `reward(sim, action)`, called after each step. It gives an array [copies], or a dict of named terms,
            which are summed and each logged as `info/reward.<name>`.
        observe: `observe(sim)` gives an array [copies, ...], a list of arrays to put side by side, or a dict of such
            groups. The actor leaves out the group `critic`. Unset: the joints' positions and speeds.
        failed: `failed(sim)` gives a flag for each copy, which terminates its episode. Unset: none fails.
        start: `start(sim, ids, random)` writes the first state of the copies `ids`, which stand at the file's first
            keyframe or else in its default pose. `random` is a NumPy generator. Unset: that state with slight noise.
        period: Seconds between two actions, a whole number of the file's time steps. Unset: the nearest to 0.02.
        seconds: The length of an episode.
        vary: Domain randomisation: a dict of (lowest, highest) ranges that are drawn from for each episode, or True
            for the usual ones. `mass`, `friction`, `damping` and `strength` are factors on the file's values. `delay`
            holds the actions back, in seconds. `noise` is on the observations, as a share of each one's spread. `push`
            is a kick in m/s. Under any other name, a `function(sim, ids, random)` may set other fields, and return
            what it drew. The critic is shown what was drawn, and the actor is not.
        cost: `cost(sim, action)` gives an array [copies] that is 0 where all is well, for the setting `cost_limit`.
    """

    _fixed: Mapping[str, Any] = MappingProxyType({})  # values that take the place of those ranges of `vary`
    _is_nominal = False  # whether the other ranges are out of force
    _render_mode: str | None = None

    def __init__(
        self,
        file: str | PathLike[str],
        reward: Function,
        observe: Function | None = None,
        failed: Function | None = None,
        start: Function | None = None,
        period: float | None = None,
        seconds: float = 10.0,
        vary: Vary = None,
        cost: Function | None = None,
    ) -> None:
        functions = {"reward": reward, "observe": observe, "failed": failed, "start": start, "cost": cost}
        self._describe(file, {**functions, "period": period, "seconds": seconds, "vary": vary})
        self._workshop  # noqa: B018 - so that a mistake shows in the line that made it

    @staticmethod
    def walking(
        file: str | PathLike[str],
        vary: Vary = None,
        *,
        period: float | None = None,
        seconds: float = 10.0,
        feet: Sequence[str] | None = None,
        pose: str | Mapping[str, float] | None = None,
        gains: tuple[Any, Any] | None = None,
        speeds: Sequence[float] | None = None,
        command: Sequence[float] | None = None,
        weights: Mapping[str, float] | None = None,
        mirror: bool = True,
        simplify: bool = True,
    ) -> "Robot":
        """A legged robot that is to follow a velocity command, from its file as its maker ships it.

        The trunk, the feet, the standing pose and a left-right mirror are found in the model, and commands and rewards
        are scaled by the legs' length. `print(robot)` says what was found. Actions are the joints' target angles.

        Args:
            file: The path of the MJCF file, with or without a floor.
            vary: As for `Robot`. True takes the usual ranges.
            period: Seconds between two actions. Unset: about 0.02.
            seconds: The length of an episode.
            feet: The names of the feet's bodies. Unset: the ends of the limbs that reach the ground.
            pose: The standing pose: a keyframe's name, or a dict of joints' angles. Unset: the first keyframe, or else
                the default pose.
            gains: The servos' (kp, kd), each one number or one for each actuator. Unset: those of the file's position
                servos, and for its torque motors gains that follow from their torque limits.
            speeds: The largest commands, as (forward m/s, sideways m/s, turn rad/s). Unset: by the legs' length.
            command: One command for every episode, in place of random ones.
            weights: Other weights for some of the reward's named terms.
            mirror: Whether to learn from each step's mirror image too, where the robot has a mirror.
            simplify: Whether training may use fewer collisions and a longer time step. Evaluation never does.
        """
        episodes = {"vary": vary, "period": period, "seconds": seconds, "speeds": speeds, "command": command}
        body = {"feet": feet, "pose": pose, "gains": gains, "mirror": mirror, "simplify": simplify}
        return _Walker(file, {**episodes, **body, "weights": weights})

    def _describe(self, file: str | PathLike[str], options: dict[str, Any]) -> None:
        if not isinstance(file, str | PathLike):
            raise SettingError(f"A robot's file should be the path of an MJCF file, not {file!r:.80}.")
        for name in ("period", "seconds"):
            value = options[name]
            if not (isinstance(value, Real) and 0 < float(value) < math.inf) and (value, name) != (None, "period"):
                raise SettingError(f"`{name}` should be a number of seconds above 0, not {value!r:.80}.")
        self._given_file, self._options = file, options
        self.file = Path(file).expanduser().absolute()
        self.vary = read_ranges(options["vary"])

    @property
    def _in_force(self) -> Ranges:
        return read_ranges({**({} if self._is_nominal else self.vary), **self._fixed})

    def _make_task(self, model: "mujoco.MjModel", period: float) -> "Task":
        from supple.robots.task import ARGUMENTS, Functions

        return Functions(model, **{name: self._options[name] for name in ARGUMENTS})

    @cached_property
    def _workshop(self) -> "Workshop":
        import_extra("mujoco.batch", "mujoco")
        from supple.robots.workshop import Workshop

        options = self._options
        warns = options["vary"] is not True
        return Workshop(self.file, self._make_task, options["period"], options["seconds"], self.vary, warns=warns)

    def env(self, **values: Any) -> "RobotEnv":
        """One copy as a `gymnasium.Env`, in the file's own physics. It has MuJoCo's `model` and `data`.

        Args:
            values: Fixed values for the kinds that `vary` takes, such as `mass=1.5` or `delay=0.02`. What is not named
                is nominal. Also `render_mode`, and the options that the robot was made with, such as `seconds`.
        """
        robot = self.with_keywords(values)
        return (robot if "vary" in values else robot.nominal()).open_one(is_training=False)

    @property
    def period(self) -> float:
        """Seconds between two actions."""
        return self._workshop.rules.period

    @property
    def report(self) -> str:  # type: ignore[override]
        """Internal. What was found in the file, which `print(robot)` shows."""
        found = self._workshop.rules.task.report
        return found and f"{self._given_file}, with the options that overrule each finding:\n{found}"

    def __str__(self) -> str:
        return self.report or repr(self)

    def __repr__(self) -> str:
        return f"Robot({str(self._given_file)!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Another process reads the file for itself."""
        return {name: value for name, value in vars(self).items() if name != "_workshop"}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def nominal(self) -> Self:
        """Internal. See `Description`."""
        robot = self.with_keywords({})
        robot._is_nominal = True
        return robot

    def with_keywords(self, keywords: Mapping[str, Any]) -> Self:
        """Internal. This robot with `env_kwargs` applied."""
        for name in keywords.keys() - (known := {*NOMINAL, *self._options, "render_mode"}):
            raise SettingError(f"A robot takes no {name!r}.{suggest(name, known)} It takes {', '.join(sorted(known))}.")
        robot = copy.copy(self)
        options = {name: value for name, value in keywords.items() if name in self._options}
        if any(value is not self._options[name] for name, value in options.items()):
            vars(robot).pop("_workshop", None)
            robot._describe(self.file, self._options | options)
            robot._given_file = self._given_file
        if fixed := {name: value for name, value in keywords.items() if name in NOMINAL}:
            robot._fixed = {**self._fixed, **read_ranges(fixed)}
        robot._render_mode = keywords.get("render_mode", self._render_mode)
        robot.is_batched = robot._render_mode is None
        return robot

    def defaults(self, recipe: str) -> Tree:
        """Internal. The settings that suit its task."""
        return self._workshop.defaults(recipe)

    def open_batch(self, copies: int, threads: int, *, is_training: bool) -> "Adapter":
        """Internal. Many copies, for a run."""
        workshop = self._workshop
        from supple.robots.batch import RobotAdapter

        return RobotAdapter(workshop, self._in_force, copies, threads, is_training=is_training)

    def open_one(self, *, is_training: bool) -> "RobotEnv":
        """Internal. One copy, as a `gymnasium.Env`."""
        workshop = self._workshop
        from supple.robots.env import RobotEnv

        return RobotEnv(workshop, self._in_force, self._render_mode, is_training=is_training)


class _Walker(Robot):
    def __init__(self, file: str | PathLike[str], options: dict[str, Any]) -> None:
        self._describe(file, options)

    def _make_task(self, model: "mujoco.MjModel", period: float) -> "Task":
        from supple.robots.walking.task import Walking

        own = {name: value for name, value in self._options.items() if name not in ("vary", "period", "seconds")}
        return Walking(model, period, **own)

    def as_id(self) -> tuple[str, Tree] | None:
        usual = inspect.signature(Robot.walking).parameters
        changed = {name: value for name, value in self._options.items() if value is not usual[name].default}
        is_here = Path(self._given_file).expanduser().absolute() == self.file
        try:
            return f"{WALK}{self._given_file if is_here else self.file}", json.loads(json.dumps(changed))
        except TypeError:  # an option is the user's code
            return None
