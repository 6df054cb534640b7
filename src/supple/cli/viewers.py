"""What `supple play` wraps an environment in: a window at the task's own pace, or a video."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from rich.console import Console
from rich.status import Status

from supple import storage
from supple.errors import EnvError, SuppleError, import_extra

MOST_FRAMES_A_SECOND = 40  # faster tasks skip frames: drawing one in software takes far longer than a step


class WindowClosed(Exception):
    """The user has seen enough."""


class Watched(gymnasium.Wrapper):
    """An environment that draws its own window."""

    def reset(self, **keywords: Any) -> Any:
        with explaining_failure():
            return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        due = time.monotonic() + 1 / steps_a_second(self.env)
        result = self.env.step(action)
        time.sleep(max(due - time.monotonic(), 0))
        # Gymnasium's MuJoCo viewer would go on drawing into the window after it has gone.
        viewer: Any = getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None)
        if getattr(viewer, "window", None):
            glfw = import_extra("glfw", "mujoco")
            glfw.set_error_callback(None)
            if not glfw.get_current_context() or glfw.window_should_close(viewer.window):
                raise WindowClosed
        return result


class Filmed(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, writer: Any, status: Status) -> None:
        super().__init__(env)
        self.writer, self.status, self.stride, self.steps = writer, status, frame_stride(env), 0

    def reset(self, **keywords: Any) -> Any:
        with explaining_failure():  # it draws too, where the observation is a picture
            return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self.steps % self.stride == 0:
            with explaining_failure():
                frame = self.env.render()
            if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
                raise EnvError("The environment's `render` should return an image under render_mode='rgb_array'.")
            # H.264 needs even sides.
            padding = [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)] * (frame.ndim - 2)
            self.writer.append_data(np.pad(frame, padding, mode="edge"))
            self.status.update(f"Filming step {self.steps:,}")
        self.steps += 1
        return result


@contextmanager
def filmed(env: gymnasium.Env, path: Path) -> Iterator[Filmed]:
    """The video plays in the task's own time. `path` changes only once the video is whole."""
    import_extra("imageio_ffmpeg", "video")
    imageio = import_extra("imageio.v2", "video")
    with storage.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".video", dir=path.absolute().parent)
    with scratch as folder, Console(stderr=True).status("Filming") as status:
        partial = Path(folder) / "video.mp4"
        with imageio.get_writer(partial, fps=steps_a_second(env) / frame_stride(env), macro_block_size=2) as writer:
            yield Filmed(env, writer, status)
        with storage.writing(path):
            partial.replace(path)


def steps_a_second(env: gymnasium.Env) -> float:
    return env.metadata.get("render_fps") or 30


def frame_stride(env: gymnasium.Env) -> int:
    return math.ceil(steps_a_second(env) / MOST_FRAMES_A_SECOND)


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except SuppleError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise EnvError(f"The environment cannot be drawn: {error}") from error
    except Exception as error:  # OpenGL's bindings fail in many ways, an AttributeError among them
        raise EnvError(
            f"The environment cannot be drawn ({type(error).__name__}: {error!s:.300}). One of your own must take "
            "`render_mode` and have a `render` method. MuJoCo with no screen needs OSMesa (`apt-get install "
            "libosmesa6`), or a GPU with EGL (`apt-get install libegl1`, and MUJOCO_GL=egl)."
        ) from error
