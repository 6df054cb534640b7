"""The walking task. Every length, speed and rate scales with the legs' length, as gaits do (the Froude number)."""

import math
from typing import Any

import mujoco
import numpy as np

from supple.errors import SettingError
from supple.robots.episodes import CRITIC
from supple.robots.files import names_of
from supple.robots.simulation import Simulation
from supple.robots.task import PLAIN, Groups, Reflection, Task
from supple.robots.walking.anatomy import FLIP, find_anatomy, floors
from supple.robots.walking.gait import GRAVITY, LIFT, Gait
from supple.robots.walking.physics import Simplification, find_servos

# In units of the legs' length L, the speed √(gL) and the rate √(g/L).
TOP_SPEEDS = np.array([0.9, 0.48, 0.206])  # forward, sideways, turning. Two legs get half of the first two
LEG_REACH, OTHER_REACH = 0.6, 0.15  # radians from the standing pose that an action may ask for
LOWEST, STEEPEST = 0.5, 0.5  # a fall: the trunk below this share of its height, or the cosine of its tilt below this
SECONDS_A_COMMAND, STANDING_SHARE = 3.0, 0.05  # in training
WEIGHTS = {
    "alive": 1.0,
    "velocity": 4.0,
    "turning": 1.5,
    "lift": 0.3,
    "tilt": 1.0,
    "height": 1.0,
    "wobble": 0.03,
    "smoothness": 0.2,
}


class Walking(Task):
    """Follow a command (forward m/s, left m/s, turn rad/s), with the feet in time with a clock."""

    def __init__(
        self,
        model: mujoco.MjModel,
        period: float,
        *,
        feet: Any,
        pose: Any,
        gains: Any,
        speeds: Any,
        command: Any,
        weights: Any,
        mirror: bool,
        simplify: bool,
    ) -> None:
        self.model, self.period = model, period
        self.body = body = find_anatomy(model, pose, feet)
        self.servos = find_servos(model, body, gains)
        self.simplification = Simplification(model, body, self.servos, period) if simplify else None
        self.weights = _weights(weights)
        self.has_floor = len(floors(model)) > 0

        free = model.body_jntadr[body.trunk]
        self.root, self.root_dof = model.jnt_qposadr[free], model.jnt_dofadr[free]
        self.angles, self.dofs = model.jnt_qposadr[body.joints], model.jnt_dofadr[body.joints]
        self.pose, self.height = body.standing[self.angles], body.standing[self.root + 2] - body.floor_height

        self.is_biped = len(body.feet) == 2
        self.speed, self.rate = math.sqrt(GRAVITY * body.leg_length), math.sqrt(GRAVITY / body.leg_length)
        usual = TOP_SPEEDS * [self.speed, self.speed, self.rate] * ([0.5, 0.5, 1] if self.is_biped else 1)
        self.top_speeds = usual.round(2) if speeds is None else np.abs(_three("speeds", speeds))
        self.command = None if command is None else _three("command", command)
        self.units = np.array([usual[0], usual[0], usual[2]])  # of the errors in following a command
        self.gait = Gait(model, body, self.units)
        # A target is held for a period, and a servo follows it with a lag.
        self.lead = period / 2 + np.median((self.servos.kd + model.dof_damping[self.dofs]) / self.servos.kp)

        reach = np.where(body.legs.any(0), LEG_REACH, OTHER_REACH)
        self.bounds = tuple(np.clip(self.pose + side * reach, *self.servos.target_range.T) for side in (-1, 1))
        self.reach = reach
        if mirror and body.joint_mirror is not None and body.foot_twins is not None:
            self._use_mirror(body.joint_mirror, body.foot_twins)
        # The gyroscope, gravity, angles and speeds take noise. The last action, the command and the clock do not.
        sizes, spreads = [3, 3, model.nu, model.nu, model.nu + 5], [0.4 * self.rate, 0.5, 0.3, 1.5 * self.rate, 0]
        self.spreads = {PLAIN: np.repeat(spreads, sizes)}
        self.report = self._report(mirror)

    def _use_mirror(self, joints: Reflection, twins: np.ndarray) -> None:
        low, high = self.bounds
        images = np.sort(joints.sign * np.array([low, high])[:, joints.index], 0)
        self.bounds = np.maximum(low, images[0]), np.minimum(high, images[1])
        vector, turn, clock = Reflection.of_signs(*FLIP), Reflection.of_signs(*-FLIP), Reflection.of_signs(-1, -1)
        feet = Reflection(twins, np.ones(len(twins)))
        seen = Reflection.joined(turn, vector, joints, joints, joints, Reflection.of_signs(1, -1, -1), clock)
        self.mirror = {PLAIN: seen, CRITIC: Reflection.joined(joints, vector, Reflection.of_signs(1), feet)}, joints

    def equip(self, spec: mujoco.MjSpec) -> bool:
        self.servos.install(spec)
        if not self.has_floor:
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=1, conaffinity=2**31 - 1)
        return bool(self.servos.is_new.any()) or not self.has_floor

    def simplify(self, spec: mujoco.MjSpec) -> bool:
        if self.simplification is not None:
            self.simplification.apply(spec)
        return self.simplification is not None

    def start(self, sim: Simulation, ids: np.ndarray, random: np.random.Generator) -> None:
        sim.qpos[ids], sim.qvel[ids], sim.ctrl[ids] = self.body.standing, 0, self.pose
        sim.qpos[ids[:, None], self.angles] += random.uniform(-0.03, 0.03, (len(ids), len(self.angles)))
        sim.kept("command", 3)[ids] = self._commands(len(ids), random)

    def _commands(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.top_speeds * random.uniform(-1, 1, (count, 3)) if self.command is None else self.command

    def first_info(self, sim: Simulation) -> dict[str, Any]:
        return {"command": sim.kept("command", 3).copy()}

    def practise(self, sim: Simulation, random: np.random.Generator) -> None:
        """A real robot's command changes as it walks, and now and then it has to stand."""
        ids = np.flatnonzero(random.random(sim.nsim) < self.period / SECONDS_A_COMMAND)
        if len(ids) and self.command is None:
            walks = random.random((len(ids), 1)) > STANDING_SHARE
            sim.kept("command", 3)[ids] = self._commands(len(ids), random) * walks

    def _trunk(self, sim: Simulation) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Its rotation, its velocity and its spin in its own frame, and its height."""
        rotation, motion = sim.xmat[:, self.body.trunk].reshape(-1, 3, 3), sim.qvel[:, self.root_dof :]
        velocity = (motion[:, None, :3] @ rotation)[:, 0]
        return rotation, velocity, motion[:, 3:6], sim.qpos[:, self.root + 2] - self.body.floor_height

    def _foot_heights(self, sim: Simulation) -> np.ndarray:
        """[copies, foot], in leg lengths. A soft foot that sinks into the floor is at 0."""
        body = self.body
        heights = sim.xpos[:, body.feet, 2] + (sim.xmat[:, body.feet, 6:] * body.soles).sum(2)
        return np.maximum(heights - (body.floor_height + self.height + body.stance[:, 2]), 0) / body.leg_length

    def _suggested_action(self, sim: Simulation) -> np.ndarray:
        return np.clip(self.gait.angles(sim.time + self.lead, sim.kept("command", 3)), *self.bounds)

    def observe(self, sim: Simulation) -> Groups:
        rotation, velocity, spin, height = self._trunk(sim)
        angle = 2 * np.pi * self.gait.frequency * sim.time[:, None]
        joints = [sim.qpos[:, self.angles], sim.qvel[:, self.dofs], sim.ctrl]
        measured = [spin, -rotation[:, 2], *joints, sim.kept("command", 3), np.sin(angle), np.cos(angle)]
        hidden = [self._suggested_action(sim), velocity, height[:, None], self._foot_heights(sim)]
        return {
            PLAIN: np.concatenate(measured, 1, dtype=np.float32),
            CRITIC: np.concatenate(hidden, 1, dtype=np.float32),
        }

    def judge(self, sim: Simulation, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        rotation, velocity, spin, height = self._trunk(sim)
        command, up = sim.kept("command", 3), rotation[:, 2]
        error = np.column_stack([velocity[:, :2], spin[:, 2]]) - command
        speed_error, turn_error = np.hypot(error[:, 0], error[:, 1]), np.abs(error[:, 2])
        lift = self.gait.offsets(sim.time, command)[..., 2]
        terms = {
            "alive": np.ones(sim.nsim),
            "velocity": _closeness(speed_error / self.units[0], 0.25),
            "turning": _closeness(turn_error / self.units[2], 0.4),
            "lift": -np.abs(self._foot_heights(sim) - lift).mean(1) / LIFT,
            "tilt": -np.hypot(up[:, 0], up[:, 1]),
            "height": -np.abs(height / self.height - 0.95),
            "wobble": -np.hypot(spin[:, 0], spin[:, 1]) / self.units[2],
            "smoothness": -np.square((action - sim.previous_ctrl) / self.reach).mean(1),
        }
        terms = {name: self.weights[name] * term for name, term in terms.items()}
        has_fallen = (height < LOWEST * self.height) | (up[:, 2] < STEEPEST)
        info = {"reward": terms, "command": command.copy(), "speed_error": speed_error, "turn_error": turn_error}
        return sum(terms.values(), np.zeros(sim.nsim)), has_fallen, info

    def settings(self) -> dict[str, dict[str, Any]]:
        horizon = 2.3 / self.rate * (2 if self.is_biped else 1)  # seconds: a stride or two
        sprint = {
            "num_envs": 64,
            "gamma": round(1 - self.period / horizon, 3),
            "final_gamma": None,
            "n_step": 3,
            "updates_per_step": 1 / 16,
            "eval_every": 50_000,
            "actor": {"hidden": (128, 64), "log_std_bounds": (-5, 0), "reduction": "mean"},
            "critic": {"target_rule": "mean"},
            "temperature": {"initial": 0.001, "in_backup": True, "entropy_ratio": 1.25},
            "exploration": {"noise": (), "warmup_std": 0.2},
            "teacher": {"group": CRITIC},
        }
        return {"sprint": sprint}

    def interface(self) -> dict[str, Any]:
        joints = names_of(self.model, "joint", self.body.joints)
        entries = [f"{sensor}.{axis}" for sensor in ("gyroscope", "gravity") for axis in "xyz"]
        entries += [f"{joint}.{what}" for what in ("position", "speed", "last_action") for joint in joints]
        entries += ["command.forward", "command.left", "command.turn", "clock.sin", "clock.cos"]
        numbers = {
            "standing_pose": self.pose,
            "kp": self.servos.kp,
            "kd": self.servos.kd,
            "top_speeds": self.top_speeds,
        }
        rounded = {name: [float(f"{value:.6g}") for value in values] for name, values in numbers.items()}
        return {"observations": {PLAIN: entries}, "joints": joints, **rounded, "clock_frequency": self.gait.frequency}

    def _report(self, wants_mirror: bool) -> str:
        body, servos, (forward, sideways, turning) = self.body, self.servos, self.top_speeds
        gains = f"kp {_span(servos.kp)} and kd {_span(servos.kd)}"
        mirror = "left and right, so each step is also learned from as its mirror image (mirror=False)"
        lines = {
            "Trunk": f"{names_of(self.model, 'body', range(body.trunk, body.trunk + 1))[0]}, {self.height:.2f} m high",
            "Feet": f"{', '.join(names_of(self.model, 'body', body.feet))} (feet=[...])",
            "Pose": f"{body.pose_source} (pose=...)",
            "Servos": f"{'set to' if servos.is_new.any() else 'as in the file,'} {gains} (gains=(kp, kd))",
            "Commands": f"up to {forward:g} m/s forward, {sideways:g} sideways and {turning:g} rad/s (speeds=...)",
            "Mirror": mirror if self.mirror else f"none, as {body.asymmetry}" if wants_mirror else "none",
            "Training": f"{self.simplification} (simplify=False)" if self.simplification else "in the file's physics",
        }
        lines |= {} if self.has_floor else {"Floor": "added, as the file has none"}
        return "\n".join(f"  {name + ':':<10}{text}" for name, text in lines.items())


def _closeness(error: np.ndarray, width: float) -> np.ndarray:
    """1 at no error. It has a slope however large the error is, and a steeper one within `width`."""
    return (1 - error + np.exp(-error / width)) / 2


def _three(name: str, value: Any) -> np.ndarray:
    try:
        if (numbers := np.asarray(value, float)).shape == (3,) and np.isfinite(numbers).all():
            return numbers
    except (TypeError, ValueError):
        pass
    raise SettingError(f"`{name}` should be three numbers (forward m/s, left m/s, turn rad/s), not {value!r:.80}.")


def _weights(given: Any) -> dict[str, float]:
    given = given or {}
    if not isinstance(given, dict) or not all(
        name in WEIGHTS and isinstance(given[name], int | float) for name in given
    ):
        raise SettingError(
            f"`weights` should be a dict with a number for any of {', '.join(WEIGHTS)}, not {given!r:.80}."
        )
    return WEIGHTS | given


def _span(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (values.min(), values.max())))
