"""A folder of checkpoints. Each is a manifest and immutable files; they share the replay chunks that did not change.

Renaming the manifest into place is the commit. Nothing older is deleted before that is on disk.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from supple import storage
from supple.data import Chunk
from supple.errors import FileError, warn

KIND = "supple checkpoint"
MAX_MANIFEST_BYTES = 64 * 2**20
MAX_FILES = 500_000  # 2 TB of replay
_MANIFEST = re.compile(r"(\d{6,12})-manifest\.json")
_DATA = re.compile(r"(\d{6,12})-(?:weights|optimizers|state|replay-\d+)\.safetensors")

Entry = dict[str, Any]  # a file's name, size and checksum


@dataclass
class Checkpoint:
    """One whose files have all been checked."""

    path: Path  # of the manifest
    header: dict[str, Any]  # settings, spaces, machine and counters
    parts: dict[str, Any]
    chunks: list[Entry]

    def read_chunks(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        for entry in self.chunks:
            yield entry["start"], safetensors.torch.load(_read_checked(self.path.parent, entry))


class Checkpoints:
    """The caller holds the folder's lock while it commits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored_chunks: dict[int, Entry] = {}
        self.damaged: set[Path] = set()

    def manifests(self) -> list[Path]:
        """Newest first."""
        return [path for _, path in sorted(self._numbered(_MANIFEST), reverse=True)]

    def commit(self, header: Mapping[str, Any], parts: Mapping[str, Any], chunks: Iterable[Chunk]) -> None:
        number = 1 + max((number for number, _ in self._numbered(_MANIFEST) + self._numbered(_DATA)), default=0)
        prefix = f"{number:06d}-"
        manifest = self.folder / f"{prefix}manifest.json"
        try:
            entries = {}
            for name, part in parts.items():
                tensors: dict[str, Tensor] = {}
                tree = storage.pack(part, tensors)
                entries[name] = self._write(prefix + name, tensors) | {"tree": tree}
            stored = {chunk.start: self._write_chunk(prefix, chunk) for chunk in chunks}
            with storage.writing(self.folder):
                storage.sync(self.folder)
            content = {**header, "parts": entries, "chunks": list(stored.values())}
            storage.write_atomically(manifest, storage.seal(KIND, content).encode())
        except BaseException:
            if not manifest.exists():
                _delete(self.folder.glob(f"{prefix}*.safetensors"))
            raise
        self.stored_chunks = stored
        self._prune()

    def _write_chunk(self, prefix: str, chunk: Chunk) -> Entry:
        known = self.stored_chunks.get(chunk.start)
        if known is not None and known["version"] == chunk.version and (self.folder / known["file"]).exists():
            return known
        return self._write(f"{prefix}replay-{chunk.start}", chunk.tensors) | {
            "start": chunk.start,
            "version": chunk.version,
        }

    def _write(self, stem: str, tensors: Mapping[str, Tensor]) -> Entry:
        content, name = storage.tensors_to_bytes(tensors), f"{stem}.safetensors"
        storage.write_atomically(self.folder / name, content, sync_folder=False)
        return {"file": name, "size": len(content), "sha256": storage.checksum(content)}

    def _prune(self) -> None:
        """Keeps the two newest that are sound, and deletes only files that a checkpoint would have written."""
        kept, used = list[Path](), set[str]()
        for manifest in self.manifests():
            if len(kept) < 2 and manifest not in self.damaged:
                with suppress(FileError):
                    used |= {entry["file"] for entry in _entries(_read_manifest(manifest))}
                    kept.append(manifest)
        _delete(manifest for manifest in self.manifests() if manifest not in kept)
        _delete(path for _, path in self._numbered(_DATA) if path.name not in used)
        _delete(self.folder.glob(f".[0-9]*{storage.PARTIAL}"))

    def load(self) -> Checkpoint:
        """The newest that is whole."""
        manifests, faults = self.manifests(), []
        if not manifests:
            raise FileError(
                f"There is no checkpoint in {self.folder}. Give a run folder, or a path that `Agent.save` wrote; "
                "a policy file opens with `load_policy`."
            )
        for manifest in manifests:
            try:
                checkpoint = _read_checkpoint(manifest)
            except storage.NewerFormatError:
                raise
            except FileError as error:
                faults.append(str(error))
                self.damaged.add(manifest)
                continue
            if faults:
                warn(f"{faults[0]} Falling back to the older checkpoint {manifest.name}.")
            return checkpoint
        if self.manifests() != manifests:  # a live run has pruned them meanwhile
            return self.load()
        raise FileError(f"No checkpoint in {self.folder} is whole. {' '.join(dict.fromkeys(faults))}")

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Replay now holds this checkpoint's chunks, so the next commit need not write them again."""
        self.stored_chunks = {entry["start"]: entry for entry in checkpoint.chunks}

    def _numbered(self, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
        matches = ((pattern.fullmatch(path.name), path) for path in self.folder.glob("*"))
        return [(int(match[1]), path) for match, path in matches if match]


def _read_manifest(path: Path) -> dict[str, Any]:
    with storage.reading(path):
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise FileError(f"{path} is larger than {MAX_MANIFEST_BYTES // 2**20} MiB, the limit for a manifest.")
        content = storage.unseal(KIND, path.read_bytes(), path)
        entries = _entries(content)
        if len(entries) > MAX_FILES:
            raise FileError(f"{path} lists more than {MAX_FILES:,} files, the limit for a manifest.")
        for entry in entries:
            if not _DATA.fullmatch(entry["file"]):
                raise FileError(f"{path} points to {entry['file']!r:.100}, which is no file of its own folder.")
    return content


def _entries(content: Mapping[str, Any]) -> list[Entry]:
    return [*content["parts"].values(), *content["chunks"]]


def _read_checkpoint(path: Path) -> Checkpoint:
    header = _read_manifest(path)
    with storage.reading(path):
        parts = {
            name: storage.unpack(entry["tree"], safetensors.torch.load(_read_checked(path.parent, entry)))
            for name, entry in header.pop("parts").items()
        }
        chunks = header.pop("chunks")
        for entry in chunks:
            _read_checked(path.parent, entry)
    return Checkpoint(path, header, parts, chunks)


def _read_checked(folder: Path, entry: Entry) -> bytes:
    path = folder / entry["file"]
    with storage.reading(path):
        if not path.is_file():
            raise FileError(f"{path} is missing.")
        if path.stat().st_size != entry["size"]:
            raise FileError(f"{path} is damaged: it has {path.stat().st_size:,} bytes, not {entry['size']:,}.")
        content = path.read_bytes()
        if storage.checksum(content) != entry["sha256"]:
            raise FileError(f"{path} is damaged: its checksum does not match.")
    return content


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):  # what stays is pruned by a later commit
            path.unlink()
