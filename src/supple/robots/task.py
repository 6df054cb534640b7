"""What a robot is asked to do: the seam between a simulation and a reward, and the user's functions behind it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np

from supple.envs.info import COST
from supple.errors import EnvError
from supple.robots.files import control_bounds, names_of
from supple.robots.simulation import Simulation

PLAIN = "obs"  # the group of an observation that is one array
START_NOISE = 0.01  # in radians or metres, and those a second
Groups = dict[str, np.ndarray]


class Reflection(NamedTuple):
    """Entry i of the mirror image is `sign[i]` times entry `index[i]`."""

    index: np.ndarray  # type: ignore[assignment]
    sign: np.ndarray

    @staticmethod
    def of_signs(*signs: float) -> "Reflection":
        return Reflection(np.arange(len(signs)), np.array(signs, float))

    @staticmethod
    def joined(*parts: "Reflection") -> "Reflection":
        starts = np.cumsum([0, *(len(part.index) for part in parts)])
        index = [start + part.index for start, part in zip(starts, parts, strict=False)]
        return Reflection(np.concatenate(index), np.concatenate([part.sign for part in parts]))


class Task:
    """It holds no state of its own: that of the copies is in `sim`."""

    mirror: tuple[dict[str, Reflection], Reflection] | None = None  # of each group, and of the action
    spreads: Groups | None = None  # of the observations, for `noise`. Unset: as measured under random actions
    report = ""  # what the user should know of what was found or simplified

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model
        self.bounds = control_bounds(model)

    def equip(self, spec: mujoco.MjSpec) -> bool:
        """Changes the file for training and scoring alike. Returns whether it did."""
        return False

    def simplify(self, spec: mujoco.MjSpec) -> bool:
        """Changes the file for training alone, to make it faster. Returns whether it did."""
        return False

    def start(self, sim: Simulation, ids: np.ndarray, random: np.random.Generator) -> None:
        """Those copies stand at the file's first keyframe, or else in its default pose."""
        joints = sim.model.jnt_qposadr[sim.model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)]
        sim.qpos[ids[:, None], joints] += random.uniform(-START_NOISE, START_NOISE, (len(ids), len(joints)))
        sim.qvel[ids] += random.uniform(-START_NOISE, START_NOISE, (len(ids), sim.model.nv))

    def first_info(self, sim: Simulation) -> dict[str, Any]:
        """The `info` of a reset."""
        return {}

    def practise(self, sim: Simulation, random: np.random.Generator) -> None:
        """In training, this comes between a step's reward and its observation."""

    def observe(self, sim: Simulation) -> Groups:
        return {PLAIN: np.concatenate([sim.qpos, sim.qvel], 1, dtype=np.float32)}

    def judge(self, sim: Simulation, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """The step's reward, whether each copy has failed, and `info`."""
        raise NotImplementedError

    def settings(self) -> dict[str, dict[str, Any]]:
        """For a recipe by its name, the settings that suit this task better than the recipe's own."""
        return {}

    def interface(self) -> dict[str, Any]:
        """What the code on the robot has to know, besides the period and the actuators' names."""
        return {
            "observations": {PLAIN: self._entries("position", "jnt_qposadr") + self._entries("speed", "jnt_dofadr")}
        }

    def _entries(self, what: str, addresses: str) -> list[str]:
        model = self.model
        sizes = np.diff(getattr(model, addresses), append=model.nq if what == "position" else model.nv).tolist()
        joints = zip(names_of(model, "joint", range(model.njnt)), sizes, strict=True)
        return [f"{name}.{what}" + f"[{index}]" * (size > 1) for name, size in joints for index in range(size)]


class Functions(Task):
    """A task of the user's own functions. What they give is checked at every call."""

    def __init__(self, model: mujoco.MjModel, **functions: Callable[..., Any] | None) -> None:
        super().__init__(model)
        self.functions = {name: function for name, function in functions.items() if function or name == "reward"}
        for name, function in self.functions.items():
            check_signature(name, function, ARGUMENTS[name])

    def _call(self, name: str, *arguments: Any) -> Any:
        return self.functions[name](*arguments)  # type: ignore[misc]

    def start(self, sim: Simulation, ids: np.ndarray, random: np.random.Generator) -> None:
        if "start" not in self.functions:
            return super().start(sim, ids, random)
        self._call("start", sim, ids, random)

    def observe(self, sim: Simulation) -> Groups:
        if "observe" not in self.functions:
            return super().observe(sim)
        seen = self._call("observe", sim)
        if not isinstance(seen, Mapping):
            return {PLAIN: _rows(seen, sim.nsim, "`observe`")}
        return {name: _rows(group, sim.nsim, f"The group {name!r} of `observe`") for name, group in seen.items()}

    def judge(self, sim: Simulation, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        copies, given = sim.nsim, self._call("reward", sim, action)
        failed = np.zeros(copies, bool)
        if "failed" in self.functions:
            failed = _one_each(self._call("failed", sim), copies, "`failed`") != 0
        info = {COST: _one_each(self._call("cost", sim, action), copies, "`cost`")} if "cost" in self.functions else {}
        if not isinstance(given, Mapping):
            return _one_each(given, copies, "`reward`"), failed, info
        terms = {str(name): _one_each(term, copies, f"The term {name!r} of `reward`") for name, term in given.items()}
        return sum(terms.values(), np.zeros(copies)), failed, {**info, "reward": terms}

    def interface(self) -> dict[str, Any]:
        return {} if "observe" in self.functions else super().interface()


ARGUMENTS = {
    "reward": ("sim", "action"),
    "cost": ("sim", "action"),
    "observe": ("sim",),
    "failed": ("sim",),
    "start": ("sim", "ids", "random"),
}
_AXES = "The arrays of `sim` lead with the copies: write `sim.qpos[:, 0]`, and sum with `axis=1`."


def check_signature(name: str, function: Any, arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise EnvError(f"`{name}` should be a function({', '.join(arguments)}): {error}.") from None
    except ValueError:  # compiled code may have no signature
        pass


def _numbers(value: Any, dtype: type, what: str) -> np.ndarray:
    if value is None:
        raise EnvError(f"{what} gave None. It has to return its result.")
    try:
        return np.array(value, dtype)
    except (TypeError, ValueError) as error:
        raise EnvError(f"{what} should give an array of numbers: {error}") from None


def _one_each(value: Any, copies: int, what: str) -> np.ndarray:
    """A plain Python number is a constant. One of NumPy's is what a sum over all the copies leaves."""
    if type(value) in (int, float, bool):
        return np.full(copies, float(value))
    array = _numbers(value, float, what)
    if array.shape not in ((copies,), (copies, 1)):
        raise EnvError(
            f"{what} should give one value for each of {copies} copies, not the shape {array.shape}. {_AXES}"
        )
    return array.reshape(copies)


def _rows(value: Any, copies: int, what: str) -> np.ndarray:
    """The arrays of a list stand side by side."""
    if isinstance(value, list | tuple) and value:
        return np.concatenate([_rows(part, copies, what).reshape(copies, -1) for part in value], 1)
    array = _numbers(value, np.float32, what)
    if array.shape[:1] != (copies,):
        raise EnvError(f"{what} should give a row for each of {copies} copies, not the shape {array.shape}. {_AXES}")
    return array if array.ndim > 1 else array[:, None]
