"""The matrix kernel and the vector maths under each compiler and instruction set, against float64."""

import platform
import shutil
import subprocess

import pytest
import torch

from supple.accel import build
from tests.accel.test_emitter import layers, natively, operands

IS_X86 = platform.machine() == "x86_64"
COMPILERS = ["cc", "clang", *(f"{name} -march={march}" for name in ("gcc", "clang") for march in ("haswell", "x86-64"))]
# Around the edges of a tile, of a vector, of a panel's depth and of a run of rows.
SHAPES = [(1, 1, 2, 2), (2, 7, 5, 3), (1, 8, 16, 16), (3, 13, 129, 33), (1, 530, 17, 50), (2, 64, 300, 64)]


@pytest.fixture(params=[COMPILERS[0], *(pytest.param(name, marks=pytest.mark.slow) for name in COMPILERS[1:])])
def compiler(request, monkeypatch):
    if not shutil.which(request.param.split()[0]) or ("-march" in request.param and not IS_X86):
        pytest.skip(f"needs {request.param}")
    monkeypatch.setenv("CC", request.param)


@pytest.mark.usefixtures("compiler")
def test_products_of_any_shape_and_strides():
    def products(a, b, wide):
        turned = [x.mT.contiguous().mT for x in (a, b)]
        return a @ b, turned[0] @ b, a @ turned[1], a @ wide[..., ::2], a[:1].expand_as(a) @ b

    generator = torch.Generator().manual_seed(0)
    for members, rows, inner, columns in SHAPES:
        shapes = (rows, inner), (inner, columns), (inner, 2 * columns)
        inputs = [torch.randn(members, *shape, generator=generator) for shape in shapes]
        got, left_to_pytorch = natively(products, *inputs)
        right = products(*(x.double() for x in inputs))
        torch.testing.assert_close(got, right, check_dtype=False, rtol=0, atol=1e-4)
        assert not left_to_pytorch


@pytest.mark.usefixtures("compiler")
def test_layers_and_their_gradients():
    torch.testing.assert_close(natively(layers, *operands())[0], layers(*operands()), rtol=1e-5, atol=1e-5)


ON_ARM = r"""
#include <stdio.h>
void supple_matmul(void *const *, i64, i64);
int main(void) {
  i64 n[9];
  static f32 a[1 << 16], b[1 << 16], out[1 << 16];
  while (fread(n, 8, 9, stdin) == 9 && fread(a, 4, n[0] * n[1], stdin) && fread(b, 4, n[1] * n[2], stdin)) {
    void *p[12] = {a, b, out};
    for (int i = 0; i < 9; i++) p[3 + i] = (void *)n[i];
    supple_matmul(p, 0, n[0]);
    #pragma omp simd
    for (i64 i = 0; i < n[0] * n[2]; i++) out[i] = log1p_f32(exp_f32(tanh_f32(out[i] / 16)));
    fwrite(out, 4, n[0] * n[2], stdout);
  }
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]])
def test_neon_under_emulation(command, tmp_path):
    if not all(map(shutil.which, [command[0], "aarch64-linux-gnu-gcc", "qemu-aarch64"])):
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    (tmp_path / "main.c").write_text(build.kernel_source([]) + ON_ARM)
    flags = [flag for flag in (*build.FLAGS, *build.RUNTIME_FLAGS) if flag != "-shared"]
    sources = [tmp_path / "main.c", build.SOURCES / "matmul.c", build.SOURCES / "team.c"]
    subprocess.run([*command, *flags, "-static", *sources, "-o", tmp_path / "main", "-lm"], check=True)
    given, right = b"", []
    for _, rows, inner, columns in SHAPES:
        a, b = torch.randn(rows, inner), torch.randn(inner, columns)
        for stored, strides in ((b, (columns, 1)), (b.T.contiguous(), (1, inner))):
            sizes = torch.tensor([rows, inner, columns, 0, inner, 1, 0, *strides])
            given += b"".join(x.numpy().tobytes() for x in (sizes, a, stored))
            right.append((a @ b / 16).tanh().exp().log1p().flatten())
    output = subprocess.run(["qemu-aarch64", tmp_path / "main"], input=given, capture_output=True, check=True).stdout
    torch.testing.assert_close(torch.frombuffer(bytearray(output), dtype=torch.float32), torch.cat(right))
