"""From C to a loaded library: which compiler, with which flags."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from supple.accel.cache import Cache, cache_folder
from supple.errors import install_hint
from supple.system.quota import cores

SOURCES = Path(__file__).parent / "c"
KERNELS_IN_A_LIBRARY = 32  # libraries are built side by side
# No fast-math: it would drop the checks for NaN, and may make the whole process flush subnormals.
FLAGS = ("-O2", "-fwrapv", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-w")
Result = TypeVar("Result")


class BuildError(Exception):
    """Its text goes on from "because", and ends with the cure."""


class CompilerError(BuildError):
    """Another compiler may succeed."""


class Unit(NamedTuple):
    """What becomes one library."""

    source: str
    flags: tuple[str, ...]


def runtime_unit(name: str) -> Unit:
    """`name` is "team", or one of the two products, "matmul" and "windows"."""
    if name == "team":
        return Unit(read_sources("common.h", "threads.h", "team.c", "watch.c"), ())
    source = read_sources("common.h", "dense.h", "sparse.h", "matmul.c")
    return Unit(source, ("-ffp-contract=fast", f"-DWINDOWS={int(name == 'windows')}"))


def kernel_unit(kernels: Iterable[str]) -> Unit:
    functions = (
        f"EXPORT void kernel{number}(void *const *p, i64 start, i64 stop) {{\n{code}\n}}\n"
        for number, code in enumerate(kernels)
    )
    # A value that is computed in two kernels has to round alike in both, as where a minimum is looked for again.
    return Unit("\n".join([read_sources("common.h", "maths.h"), *functions]), ("-ffp-contract=off",))


def read_sources(*names: str) -> str:
    return "\n".join((SOURCES / name).read_text(encoding="utf-8") for name in names)


def library_flags(system: str) -> list[str]:
    """`system` is as in `sys.platform`."""
    return ["-shared"] if system == "win32" else ["-shared", "-fPIC", "-pthread", "-lm"]


def processor_flags(command: Sequence[str], system: str, machine: str) -> list[str]:
    is_x86 = machine.lower() in ("x86_64", "amd64")
    has_target = any(word.startswith(("-march=", "-mcpu=")) for word in command)
    flags = ["-march=native" if is_x86 else "-mcpu=native"] * (not has_target) + ["-mprefer-vector-width=512"] * is_x86
    # MinGW's GCC spills vectors to a stack that it has not aligned (its bug 54412).
    is_mingw = system == "win32" and is_x86 and Path(command[0]).stem.lower().endswith("cc")
    return flags + ["-Wa,-muse-unaligned-vector-move"] * is_mingw


class Toolchain:
    """A compiler, and all that it has built for this process."""

    def __init__(self, command: tuple[str, ...], folder: Path) -> None:
        self.command, self.cache = command, Cache(folder)
        self.functions: dict[str, int] = {}  # addresses: of kernels by their code, and of the runtime's by its name
        self.libraries: dict[str, ctypes.CDLL] = {}  # of the runtime
        self.failure: CompilerError | None = None  # where it has never built anything
        self.flags = [*FLAGS, *processor_flags(command, sys.platform, platform.machine())]
        # A cache in a home folder may be shared by machines of several kinds.
        program, processor = Path(command[0]).stat(), sorted(torch.cpu.get_capabilities().items())
        self.identity = f"{command} {program.st_size} {program.st_mtime} {sys.platform} {processor}"

    def addresses(self, kernels: Iterable[str], products: Iterable[str]) -> dict[str, int]:
        """Of these kernels and products, among others. The runtime is built beside the first ones."""
        new = [code for code in dict.fromkeys(kernels) if code not in self.functions]
        count = -(-len(new) // KERNELS_IN_A_LIBRARY)
        groups = [new[first::count] for first in range(count)]
        missing = [name for name in dict.fromkeys(["matmul", *products, "team"]) if name not in self.libraries]
        with ThreadPoolExecutor(cores()) as pool:
            libraries = list(pool.map(self._load, [*map(runtime_unit, missing), *map(kernel_unit, groups)]))
        runtime = dict(zip(missing, libraries, strict=False))
        for name, library in runtime.items():
            self.functions[name] = _address(library.supple_run_lanes if name == "team" else library.supple_product)
        self.libraries |= runtime
        for group, library in zip(groups, libraries[len(missing) :], strict=True):
            self.functions |= {code: _address(library[f"kernel{number}"]) for number, code in enumerate(group)}
        return self.functions

    def _load(self, unit: Unit) -> ctypes.CDLL:
        try:
            path = self.cache.entry(f"{self.identity} {self.flags} {unit}", partial(self._build, unit))
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise CompilerError(
                f"its code cannot be built or loaded ({error}). "
                "Set SUPPLE_CACHE_DIR to a folder that has room, and from which programs may run."
            ) from error

    def _build(self, unit: Unit, library: Path) -> None:
        library.with_suffix(".c").write_text(unit.source, encoding="utf-8")
        self.run([*self.flags, *unit.flags], library)

    def run(self, flags: Sequence[str], library: Path) -> None:
        """Builds `library` from the .c file of its name."""
        command = [*self.command, *flags, f"{library.stem}.c", "-o", library.name, *library_flags(sys.platform)]
        # In a group of its own, so that Ctrl-C reaches only the run, which then saves.
        apart = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        built = subprocess.run(
            command,
            cwd=library.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            start_new_session=True,
            creationflags=apart,
        )
        if built.returncode:
            raise CompilerError(
                f"{self.command[0]} failed ({built.stderr.strip():.300}). Set CC to a recent GCC or Clang, or unset it "
                f"and take the compiler that an extra brings. {install_hint('compiler')}"
            )

    def scratch_folder(self) -> tempfile.TemporaryDirectory[str]:
        """One from which programs may run."""
        return tempfile.TemporaryDirectory(dir=self.cache.folder, ignore_cleanup_errors=True)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def toolchain() -> Toolchain:
    """The first that is not known to fail."""
    known = _toolchains(os.environ.get("CC", "").strip(), cache_folder())
    for candidate in known:
        if candidate.failure is None:
            return candidate
    raise BuildError(str(known[0].failure))


def with_toolchain(build: Callable[[Toolchain], Result]) -> Result:
    """Tries each in turn. A Mac without the developer tools has a `cc` that builds nothing."""
    while True:
        candidate = toolchain()
        try:
            return build(candidate)
        except CompilerError as error:
            if candidate.libraries:
                raise
            candidate.failure = CompilerError(str(error))  # with no traceback, which would keep its caller alive


@cache
def _toolchains(asked: str, folder: Path) -> list[Toolchain]:
    commands = find_compilers(asked, sys.platform)
    if not commands:
        what = f"CC is {asked!r}, and there is no such program. Unset it" if asked else "there is no C compiler"
        raise BuildError(f"{what}. An extra brings one. {install_hint('compiler')}")
    private = Cache.private(folder)
    return [Toolchain(command, private) for command in commands]


def find_compilers(asked: str, system: str) -> list[tuple[str, ...]]:
    """The commands to try, in order. `asked` is the value of CC."""
    zig = [[sys.executable, "-m", "ziglang", "cc"]] * bool(find_spec("ziglang")) + [["zig", "cc"]]
    usual = [*zig, ["clang"], ["gcc"], ["cc"]] if system == "win32" else [["cc"], ["gcc"], ["clang"], *zig]
    found: dict[tuple[str, ...], tuple[str, ...]] = {}  # `cc` is often a link to one of the others
    for program, *flags in [split_command(asked, system)] if asked else usual:
        if path := shutil.which(program):
            found.setdefault((os.path.realpath(path), *flags), (os.path.abspath(path), *flags))  # noqa: PTH100
    return list(found.values())


def split_command(text: str, system: str) -> list[str]:
    """A path may hold spaces, and on Windows backslashes."""
    if shutil.which(text):
        return [text]
    try:
        return shlex.split(text.replace("\\", "\\\\") if system == "win32" else text)
    except ValueError:
        return [text]
