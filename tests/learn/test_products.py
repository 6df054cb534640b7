import os
import random
import zipfile

import pytest
import torch

from supple.learn import graphs, products
from supple.machine import using_threads

needs_avx512 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="needs AVX-512")
LAYOUTS = (
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1].expand_as(x),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
)


def laid_out(x, layout):
    """A contiguous tensor, and the view of it that has `x`'s shape in that layout, to be taken inside the graph."""
    view = LAYOUTS[layout](x)
    return view._base if view._is_view() else view, view.shape, view.stride()


@needs_avx512
def test_products_of_any_size_and_layout_are_exact_on_small_whole_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LIBRARY_PATH", "own")
    monkeypatch.setattr(products, "are_faster", lambda: True)
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    sizes = (1, 7, 8, 16, 17, 32, 33, 100, 256, 257, 600)  # around the edges of a vector, a tile and a panel

    def whole(*shape):
        return torch.randint(-8, 9, shape, generator=generator).float()

    operands = []
    for case in range(48):
        members, (rows, inner, columns) = draw.randint(1, 3), draw.choices(sizes, k=3)
        operands += [laid_out(whole(members, rows, inner), case % 4)]
        operands += [laid_out(whole(members, inner, columns), case // 4 % 4)]
    inputs = (whole(9), whole(5, 7), whole(7, 9), *(base for base, _, _ in operands))

    def multiply(_, bias, a, b, *bases):
        views = [base.as_strided(shape, strides) for base, (_, shape, strides) in zip(bases, operands, strict=True)]
        left_alone = [a.double() @ b.double(), a[:, :0] @ b[:0], torch.addmm(bias, a, b, alpha=2)]
        return [a @ b, torch.addmm(bias, a, b), *left_alone, *map(torch.bmm, views[::2], views[1::2])]

    with using_threads(3):
        results = graphs.Graph(torch.nn.Identity(), multiply, "products")(*inputs)
    torch.testing.assert_close(results, multiply(None, *inputs), rtol=0, atol=0)
    assert os.environ["LIBRARY_PATH"] == "own"
    with zipfile.ZipFile(next(tmp_path.glob("*.pt2"))) as package:
        wrapper = package.read(next(name for name in package.namelist() if name.endswith("wrapper.cpp")))
    assert wrapper.count(b"CHECK(aoti_torch_cpu_product(") == 2 + 48


@pytest.mark.parametrize(
    ("extensions", "chosen"),
    [
        ({"sse4a": True, "avx512_f": True}, True),
        ({"sse4a": True, "avx512_f": False}, False),
        ({}, False),
        ({"sse4a": False, "avx512_f": True}, False),
    ],
)
def test_only_amd_with_avx512_gets_them(extensions, chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: extensions)
    monkeypatch.setattr("sys.platform", "linux")
    assert products.are_faster() == chosen
