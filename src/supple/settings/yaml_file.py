"""Settings as YAML."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from supple.config import Config
from supple.errors import FileError, SettingError
from supple.settings.tree import Tree, as_tree, merge, to_stored

FORMAT = 1
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out


def read_settings(path: Path) -> Tree:
    """The settings in a file. One that a run wrote is complete, so that a retuned recipe cannot change it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise FileError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise SettingError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a settings file.")
    document = parse(content, str(path))
    if not isinstance(document, Mapping | None):
        raise SettingError(f"{path} should hold lines of `setting: value`, but holds {str(document)[:60]!r}.")
    settings = merge({}, document or {})
    settings.pop("resolved", None)
    version = settings.pop("format", None)
    if version not in (None, FORMAT):
        raise FileError(f"{path} has format {version}, and this supple reads format {FORMAT}. Upgrade supple.")
    try:
        config = Config(**settings)
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None
    return settings if version is None else as_tree(config)


def parse(text: bytes | str, source: str) -> Any:
    try:
        _check_limits(text, source)
        return _yaml().load(text)
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, SettingError):
            raise
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        raise SettingError(f"{where} is not valid YAML: {problem or error}.") from None


def dump_settings(config: Config, resolved: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    _yaml().dump({"format": FORMAT, **to_stored(config), "resolved": dict(resolved)}, stream)
    return stream.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def _check_limits(text: bytes | str, source: str) -> None:
    """Counts values as the parser meets them, so that nothing is built from a file that expands without end."""
    total, sizes, opened = 0, dict[str, int](), list[tuple[str, int]]()
    for event in _yaml().parse(text):
        if isinstance(event, events.AliasEvent):
            # An anchor that is still open would hold itself.
            total += MAX_VALUES + 1 if event.anchor in dict(opened) else sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        else:
            total += 1
        if len(opened) > MAX_DEPTH or total > MAX_VALUES:
            raise SettingError(
                f"{source}, line {event.start_mark.line + 1}: settings may nest {MAX_DEPTH} deep and hold "
                f"{MAX_VALUES:,} values, counting those that aliases repeat."
            )
