"""Reading another library's file without running any of it."""

import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from supple.errors import FileError, SuppleError

SUPPORTED = (
    "supple imports FastSAC from UniLab and holosoma (model_N.pt), "
    "and SAC, TD3, DDPG and TQC from Stable-Baselines3 (.zip)."
)
# What interpreting wrong content raises, whether in `zipfile`, `json`, `torch.load` or a reader.
_FAULTS = (ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError)


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    try:
        yield
    except SuppleError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}. {SUPPORTED}") from error
    except KeyError as error:
        raise FileError(f"{path} is incomplete: it lacks {error!s:.200}. Use a whole checkpoint.") from error
    except (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, *_FAULTS) as error:
        raise FileError(f"{path} is damaged ({error!r:.200}). Use another copy.") from error


def read_archive(path: Path) -> dict[str, bytes]:
    """Every member of a zip, which both formats are. This checks their CRCs, and `torch.load` does not."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise FileError(f"{path} is not a checkpoint that supple can import. {SUPPORTED}")
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise FileError(f"{path} is damaged: its end is missing, as after a broken copy. Use another copy.") from None
    with archive:
        return {name: archive.read(name) for name in archive.namelist()}


def load_tensors(content: bytes, path: Path) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise FileError(
            f"{path} holds {f'a {needed[1]}' if needed else 'an object'}, which would need unpickling, and that could "
            "run code. If you trust the file, open it in its own library and save it again with only tensors and "
            "plain values."
        ) from None
