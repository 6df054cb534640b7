"""What runs in a helper process. It only ever answers calls, and imports no PyTorch unless an environment does."""

import pickle
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from supple.envs.parallel.packing import pack, pack_whole
from supple.envs.parallel.reach import Objects
from supple.envs.stepper import Stepped, Stepper
from supple.errors import EnvError
from supple.system.failure import Failure
from supple.system.process import linger, readiness


class Share(Stepper):
    """A helper's share of the copies of one adapter."""

    def make(self, factory: bytes, numbers: range) -> None:
        try:
            make = pickle.loads(factory)
        except Exception as error:
            raise EnvError(
                f"Another process failed to load the environment's code ({error!r}). "
                "Put it in a module that can be imported, or set parallel=1."
            ) from error
        with warnings.catch_warnings():  # the learner's process has shown those of the first copy
            warnings.simplefilter("ignore")
            try:
                made = Stepper(make(len(numbers)), numbers.start)
            except gymnasium.error.UnregisteredEnv as error:
                raise EnvError(
                    f"Under `parallel`, a process knows only the ids that it registers itself. {error} "
                    "Register the id inside the factory, or pass the id itself as `env`."
                ) from error
        self.put(made.take(numbers))

    def step_briefly(self, actions: Sequence[Any], info_keys: Sequence[str] | None) -> Stepped:
        """A step in the form that is quickest to send."""
        stepped = self.step(actions)
        rows, rewards, infos = stepped.rows, stepped.rewards, stepped.infos
        if {type(row) for row in rows} == {np.ndarray} and len({(row.shape, row.dtype) for row in rows}) == 1:
            rows = np.array(rows) if rows[0].ndim and rows[0].dtype.kind in "biuf" else rows  # type: ignore[assignment]
        if all(isinstance(reward, float) for reward in rewards):
            rewards = list(map(float, rewards))
        if info_keys is not None:
            infos = [{key: info[key] for key in info.keys() & info_keys} for info in infos]
        return stepped._replace(rows=rows, rewards=rewards, infos=infos)

    def load_module(self, name: str) -> None:
        import_module(name)

    def take_packed(self, numbers: Sequence[int]) -> bytes:
        return pack_whole(self.take(numbers))

    def put_packed(self, packed: bytes) -> None:
        self.put(pickle.loads(packed))

    def reach(self, request: bytes, dropped: Sequence[int]) -> bytes:
        envs = {copy.number: env for copy, env in zip(self.copies, self.envs, strict=True)}
        return cloudpickle.dumps(_OBJECTS.apply(request, dropped, envs))


_OBJECTS = Objects()


def serve(pipe: Any) -> None:
    """A call names a share, one of its methods, and how long to stay awake for the next call."""
    shares, is_readable = dict[int, Share](), readiness(pipe)
    while True:
        awake = 0.0
        message = pipe.recv_bytes()
        try:
            key, name, arguments, awake = pickle.loads(message)
            if key not in shares:
                shares[key] = Share([])
            reply = pack(getattr(shares[key], name)(*arguments))
        except BaseException as error:
            reply = pickle.dumps(Failure.of(error))
        pipe.send_bytes(reply)
        linger(is_readable, awake)
