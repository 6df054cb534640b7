"""Small tasks that each need one ability."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """A sign is shown once. After `delay` blank steps a flag goes up, and the reward is the action times that sign.

    Remembering scores 1, and anything else 0 on average.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, delay=10):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = self.np_random.choice([-1.0, 1.0]), 0
        return np.array([self.sign, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        answered = self.t > self.delay + 1
        obs = np.array([0, self.t == self.delay + 1], np.float32)
        return obs, float(self.sign * action[0]) * answered, answered, False, {}


def hide_velocities(env):
    """Keeps only positions: Pendulum's cosine and sine, or the part of a MuJoCo observation before the velocities."""
    kept = env.observation_space.shape[0] - (env.unwrapped.model.nv if hasattr(env.unwrapped, "model") else 1)
    space = spaces.Box(-np.inf, np.inf, (kept,), env.observation_space.dtype)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[:kept], space)


class Puck(gymnasium.Env):
    """A puck is slid to a random target. The reward is minus their distance, plus `weather` times a random draw.

    Only the group `critic` shows the draw, which holds for an episode. The task is the same mirrored in x or in y.
    """

    observation_space = spaces.Dict(
        {
            "policy": spaces.Box(-np.inf, np.inf, (4,), np.float32),
            "critic": spaces.Box(-np.inf, np.inf, (1,), np.float32),
        }
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, weather=0.0):
        self.weather = weather

    def observe(self):
        state = np.concatenate([self.position, self.target])
        return {"policy": state.astype(np.float32), "critic": np.array([self.draw], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.position, self.target), self.t = self.np_random.uniform(-1, 1, (2, 2)), 0
        self.draw = self.weather * self.np_random.normal()
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.position = (self.position + 0.3 * action).clip(-1, 1)
        reward = self.draw - float(np.linalg.norm(self.position - self.target))
        return self.observe(), reward, False, self.t == 20, {}


PUCK_MIRRORS = [
    {"observations": {"policy": {"sign": [x, y, x, y]}, "critic": {}}, "action": {"sign": [x, y]}}
    for x, y in ((-1, 1), (1, -1), (-1, -1))
]


class PixelReach(gymnasium.Env):
    """A red square moves to a green one that lies anywhere. The observation is only the 48 × 48 picture."""

    observation_space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def observe(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        for channel, point in enumerate((self.hand, self.target)):
            row, column = np.round(24 + 17 * point).astype(int)
            image[row - 3 : row + 3, column - 3 : column + 3, channel] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.hand, self.target), self.t = self.np_random.uniform(-1, 1, (2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.hand = (self.hand + 0.2 * action).clip(-1, 1)
        distance = float(np.linalg.norm(self.hand - self.target))
        return self.observe(), -distance, False, self.t == 20, {"is_success": distance < 0.2}


class Tank(gymnasium.Env):
    """Water is heated through an element, and loses heat to a room whose temperature is not measured.

    The observation is the water's and the element's temperatures, with `noise`, and the set point, all in kelvin. The
    action is in watts, and a step lasts `seconds`. The reward is minus the error. The set point jumps halfway through.
    """

    ELEMENT_CAPACITY, WATER_CAPACITY = 1000, 2000  # J/K
    TO_WATER, TO_ROOM = 100, 25  # W/K
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(0, 2000, (1,), np.float32)

    def __init__(self, noise=0.05, seconds=5.0, length=100):
        self.noise, self.seconds, self.length = noise, seconds, length

    def observe(self):
        readings = self.np_random.normal([self.water, self.element], self.noise)
        return np.append(readings, self.set_point).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.water, self.set_point, self.room = self.np_random.uniform([305, 305, 288], [325, 330, 296])
        self.element, self.t = self.water, 0
        return self.observe(), {}

    def step(self, action):
        heating, cooling = self.TO_WATER * (self.element - self.water), self.TO_ROOM * (self.water - self.room)
        self.element += (float(action[0]) - heating) * self.seconds / self.ELEMENT_CAPACITY
        self.water += (heating - cooling) * self.seconds / self.WATER_CAPACITY
        error, self.t = float(abs(self.set_point - self.water)), self.t + 1
        if self.t == self.length // 2:
            self.set_point = self.np_random.uniform(305, 330)
        return self.observe(), -error, False, self.t == self.length, {"error": error}


def tank_pi(obs, state=None):
    """A PI loop for `Tank`, in the shape of `predict`. The state is its integral, which rests at the limits."""
    error, integral = obs[2] - obs[0], 600.0 if state is None else state
    wanted = integral + 150 * error
    power = min(max(wanted, 0), 2000)
    return np.float32([power]), integral + 12 * error if power == wanted else integral


class OwnMountainCar(gymnasium.Wrapper):
    """supple takes it for a user's own environment, and makes a single copy."""

    def __init__(self):
        super().__init__(gymnasium.make("MountainCarContinuous-v0"))


class Hammer(gymnasium.Env):
    """Meta-World's Hammer, in a new pool for each episode.

    In EnvPool 1.2.5 every reset moves the goal 0.9 m further from the nail, and the reward follows it. So only a
    pool's first episode is the published task.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (39,), np.float64)
    action_space = spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed=None, options=None):
        import envpool

        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**30))
        self.pool = envpool.make_gymnasium("MetaWorld/Hammer-v3", seed=seed, partially_observable=False)
        return self.pool.reset()[0][0], {}

    def step(self, action):
        obs, reward, terminated, truncated, info = self.pool.step(action[None])
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {"success": info["success"][0]}


class SuccessAtTermination(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"is_success": terminated}


def rocking_demonstrations(count, seed):
    """MountainCarContinuous-v0 episodes of a script that pushes the way the car rolls, with noise."""
    env, random = gymnasium.make("MountainCarContinuous-v0"), np.random.default_rng(seed)
    for _ in range(count):
        observations, steps, ended = [env.reset(seed=int(random.integers(2**31)))[0]], [], False
        while not ended:
            action = random.normal(0.7 * np.sign(observations[-1][1]), 0.3, 1).clip(-1, 1).astype(np.float32)
            obs, reward, terminated, truncated, _ = env.step(action)
            observations.append(obs)
            steps.append((action, reward, terminated))
            ended = terminated or truncated
        actions, rewards, terminations = zip(*steps, strict=True)
        yield {"observations": observations, "actions": actions, "rewards": rewards, "terminations": terminations}
