"""An exported policy.c on a Cortex-M4: its self-test under QEMU, and its flash and RAM."""

import re
import shutil
import subprocess
from pathlib import Path

GCC = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
# The vector table: the stack, and a reset that switches the floating-point unit on before newlib starts.
START = """
void _start(void);
static void reset(void) { *(volatile unsigned *)0xE000ED88 |= 0xFu << 20; _start(); }
__attribute__((section(".vectors"), used)) static void *const vectors[] = {(void *)0x20010000, reset};
"""


def is_installed():
    return all(map(shutil.which, (GCC[0], "qemu-system-arm")))


def _run(source: Path, *command):
    return subprocess.run(command, cwd=source.parent, check=True, capture_output=True, text=True).stdout


def self_test(source: Path):
    """Its exit status, on an MPS2 board."""
    source.with_name("start.c").write_text(START)
    _run(source, *GCC, *STRICT, "-DPOLICY_SELF_TEST", "-c", source.name, "-o", "test.o")
    _run(
        source,
        *GCC,
        "test.o",
        "start.c",
        "--specs=rdimon.specs",
        "-Wl,--section-start=.vectors=0",
        "-lm",
        "-o",
        "test.elf",
    )
    qemu = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-nic", "none", "-kernel", "test.elf"]
    return subprocess.run(qemu, cwd=source.parent, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).returncode


def footprint(source: Path):
    """Bytes, with the functions of newlib that it calls. The stack is that of the policy's own functions."""
    _run(source, *GCC, *STRICT, "-fstack-usage", "-c", source.name, "-o", "policy.o")
    linking = ["--specs=nano.specs", "-nostartfiles", "-Wl,--gc-sections,-e,policy_act"]
    _run(source, *GCC, "policy.o", *linking, "-lm", "-o", "policy.elf")
    text, data, bss = map(int, _run(source, "arm-none-eabi-size", "policy.elf").splitlines()[1].split()[:3])
    stack = sum(map(int, re.findall(r"\t(\d+)\t", source.with_suffix(".su").read_text())))
    return {"flash": text + data, "static_ram": data + bss, "stack": stack}
