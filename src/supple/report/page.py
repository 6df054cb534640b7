"""The report as one HTML page, with no script and nothing to fetch."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from supple.report.content import AXES, Chart, Comparison
from supple.report.drawing import draw, styled
from supple.report.reading import Sweep
from supple.report.sweeps import NOTE, draw_sweep, height_of


def as_html(comparisons: Sequence[Comparison]) -> bytes:
    with drawing_for_a_page():
        pictures = {"svg": _svg, "sweep_svg": _sweep_svg}
        return rendered("report/page.html", comparisons=comparisons, axes=AXES, sweep_note=NOTE, **pictures)


def rendered(template: str, **values: object) -> bytes:
    """`template` is a path inside the package."""
    loader = jinja2.PackageLoader("supple", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(values).encode(errors="replace")


@contextmanager
def drawing_for_a_page() -> Iterator[None]:
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        yield


def _svg(chart: Chart, width: float, height: float) -> Markup:
    figure = Figure((width, height))
    draw(chart, figure.add_axes((0.7 / width, 0.5 / height, 1 - 0.9 / width, 1 - 0.85 / height)))
    return inline_svg(figure)


def _sweep_svg(run: str, sweep: Sweep) -> Markup:
    figure = Figure((6, height_of(sweep)), layout="constrained")
    draw_sweep(run, sweep, figure.add_subplot())
    return inline_svg(figure)


def inline_svg(figure: Figure) -> Markup:
    """matplotlib escapes the text inside it."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
