"""A report as one HTML file that needs nothing beside it. All text is escaped here, and nowhere else."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnet.arithmetic import ceil_div
from nnet.files import atomic_write, make_folder, write_json

log = logging.getLogger(__name__)

Verdict = Literal["pass", "caution", "fail", "skipped", "listed"]  # the last is for what is only shown
SEVERITY: tuple[Verdict, ...] = ("listed", "skipped", "pass", "caution", "fail")

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin: 2.5rem 0 .3rem; padding-top: 1rem; border-top: 1px solid #d8dde6 }
img { max-width: 100% } a { color: inherit } .note { color: #566074; font-size: .9rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e6e9ef; text-align: right; vertical-align: top }
th, td:not(:first-child), .summary td:nth-child(2) { overflow-wrap: normal }
:is(th, td):first-child, .summary td { text-align: left; padding-left: 0 }
th, .summary td:not(:last-child) { white-space: nowrap } .summary td { padding-right: 1.2rem }
.verdict { display: inline-block; min-width: 4.2rem; border-radius: .3rem; text-align: center; font-size: .85rem;
           font-weight: 600; padding: .1rem .3rem; vertical-align: middle }
.pass { background: #d9f2e0; color: #12552b } .caution { background: #fdeec8; color: #6b4700 }
.fail { background: #fbdad7; color: #8a1810 } .skipped, .listed { background: #e9ecf1; color: #475064 }
"""


@dataclass(frozen=True)
class Section:
    name: str  # in the JSON, and as an anchor
    title: str
    verdict: Verdict
    finding: str
    rule: str = ""  # how the verdict is reached
    figure: Figure | None = None
    table: Sequence[Sequence[str]] = ()  # the first row is the header


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = ceil_div(count, columns)
    figure = Figure(figsize=(3.3 * columns + 0.4, 3 * rows), layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, all_axes


def grade(error: float, good: float, poor: float) -> Verdict:
    """Pass an error below `good`, and caution below `poor`. Anything else fails, NaN too."""
    if error < good:
        return "pass"
    return "caution" if error < poor else "fail"


def overall(sections: Sequence[Section]) -> Verdict:
    return max((section.verdict for section in sections), key=SEVERITY.index)


def write_page(
    title: str, lines: Sequence[str], sections: Sequence[Section], about: Mapping[str, Any], folder: Path
) -> None:
    """Write `report.html` with `lines` under its title, and `report.json` with `about`. Log the verdicts."""
    make_folder(folder, "Choose another with --callback_path.")
    with atomic_write(folder / "report.html") as file:
        file.write(render(title, lines, sections).encode(errors="replace"))
    checks = {each.name: {"verdict": each.verdict, "finding": each.finding} for each in sections}
    write_json(folder / "report.json", {**about, "verdict": overall(sections), "checks": checks})
    log.info("\n%s\n", "\n".join(f"{each.verdict:8} {each.title}: {each.finding}" for each in sections))
    log.info("Wrote %s", folder / "report.html")


def render(title: str, about: Sequence[str], sections: Sequence[Section]) -> str:
    summary = "".join(
        f'<tr><td>{_badge(each.verdict)}</td><td><a href="#{escape(each.name)}">{escape(each.title)}</a></td>'
        f"<td>{escape(each.finding)}</td></tr>"
        for each in sections
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>",
            f"<h1>{escape(title)} {_badge(overall(sections))}</h1>",
            f'<p class="note">{"<br>".join(map(escape, about))}</p>',
            f'<table class="summary">{summary}</table>',
            *map(_section, sections),
            "</html>\n",
        ]
    )


def _badge(verdict: Verdict) -> str:
    return f'<span class="verdict {verdict}">{verdict}</span>'


def _section(section: Section) -> str:
    parts = [f'<h2 id="{escape(section.name)}">{escape(section.title)} {_badge(section.verdict)}</h2>']
    parts += [f"<p>{escape(section.finding)}</p>", f'<p class="note">{escape(section.rule)}</p>']
    if section.figure is not None:
        picture = io.BytesIO()
        section.figure.savefig(picture, format="png", dpi=160, metadata={"Software": None})
        source = base64.b64encode(picture.getvalue()).decode()
        width = round(92 * section.figure.get_figwidth())
        parts.append(f'<img alt="{escape(section.title)}" width="{width}" src="data:image/png;base64,{source}">')
    if section.table:
        header, *body = section.table
        rows = [_row("th", header)] + [_row("td", cells) for cells in body]
        parts.append(f"<table>{''.join(rows)}</table>")
    return "\n".join(parts)


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
