"""An explanation as HTML, with no scripts and nothing to fetch."""

from collections.abc import Sequence
from html import escape

from llgrad.workbench.figures import kernel_graph, roofline_plot
from llgrad.workbench.kernels import KernelReport, Stage
from llgrad.workbench.loops import LOOP_COLUMNS, loop_rows
from llgrad.workbench.roofline import roofline_of
from llgrad.workbench.routines import RoutineReport
from llgrad.workbench.summary import facts, overview, routine_facts
from llgrad.workbench.text import html_table, printable

# Every rule is under one class, so that a notebook's own look is left alone.
_STYLE = """
.llgrad { font: 14px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff; padding: 8px }
.llgrad h1, .llgrad h2, .llgrad dd { overflow-wrap: anywhere }
.llgrad table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 8px 0 }
.llgrad th, .llgrad td { padding: 3px 10px; border-bottom: 1px solid #e1e5ea }
.llgrad h2 { font-size: 17px; margin: 24px 0 6px }
.llgrad .figures { display: flex; flex-wrap: wrap; gap: 8px 40px }
.llgrad figure { margin: 0; max-width: 100% }
.llgrad figure div { overflow: auto; max-height: 640px }
.llgrad svg text { font: 12px system-ui, sans-serif; fill: #1d2430 }
.llgrad dl { display: grid; grid-template-columns: 5em 1fr; gap: 3px 8px; margin: 0 0 6px }
.llgrad dt { color: #5b6675 }
.llgrad dd { margin: 0; white-space: pre-wrap; font: 13px/20px ui-monospace, monospace }
.llgrad summary { cursor: pointer; color: #1f5fbf }
.llgrad .stages { display: flex; gap: 8px; overflow-x: auto }
.llgrad .stages > div { flex: none; max-width: 32em }
.llgrad pre { font: 11px/1.4 ui-monospace, monospace; background: #f5f7f9; color: inherit;
  margin: 2px 0; padding: 8px; height: 30em; overflow: auto; white-space: pre }
"""


def document(title: str, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(printable(title))}: llgrad</title></head>\n<body>{body}</body></html>\n"
    )


def fragment(name: str, device: str, notes: Sequence[str], parts: Sequence[str]) -> str:
    head = f"<style>{_STYLE}</style>\n<h1>{escape(printable(name))} on {escape(device)}</h1>"
    paragraphs = [f"<p>{escape(note)}</p>" for note in notes]
    return "\n".join(['<div class="llgrad">', head, *paragraphs, *parts, "</div>"])


def of_routine(routine: RoutineReport) -> list[str]:
    stages = [*routine.stages, Stage("compile", routine.compile_seconds, routine.assembly)]
    return [
        html_table(loop_rows(routine.loops), LOOP_COLUMNS) if routine.loops else "",
        _terms(routine_facts(routine)),
        f"<details open><summary>Stages</summary>{_columns(stages)}</details>",
    ]


def of_kernels(device: str, kernels: Sequence[KernelReport], stages: Sequence[Stage]) -> list[str]:
    figures = {"Kernels": kernel_graph(kernels)} if kernels else {}
    if kernels and (roofline := roofline_of(device)):
        figures["Roofline"] = roofline_plot(kernels, roofline)
    drawn = [f"<figure><h2>{title}</h2><div>{svg}</div></figure>" for title, svg in figures.items()]
    return [
        html_table(overview(kernels, device), words=3),
        f'<div class="figures">{"".join(drawn)}</div>',
        "<p>Forward kernels are blue, and backward ones orange. A kernel whose data stays in a "
        "cache can pass the roofline.</p>",
        f"<details><summary>Stages of the graph</summary>{_columns(stages)}</details>",
        *[_section(position, kernel) for position, kernel in enumerate(kernels)],
    ]


def _terms(labelled: dict[str, list[str]]) -> str:
    described = {label: "\n".join(texts) for label, texts in labelled.items() if texts}
    terms = "".join(f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in described.items())
    return f"<dl>{terms}</dl>"


def _section(position: int, kernel: KernelReport) -> str:
    stages = [*kernel.stages, Stage("compile", kernel.compile_seconds, kernel.assembly)]
    return (
        f'<h2 id="kernel{position}">{position} {escape(kernel.name)}</h2>{_terms(facts(kernel))}'
        f"<details{'' if position else ' open'}><summary>Stages</summary>"
        f"{_columns(stages)}</details>"
    )


def _columns(stages: Sequence[Stage]) -> str:
    columns = [
        f"<div><b>{f'after {name}' if seconds else name}</b> "
        f"{f'{1e3 * seconds:.1f} ms' if seconds else ''}<pre>{escape(text)}</pre></div>"
        for name, seconds, text in stages
        if text
    ]
    return f'<div class="stages">{"".join(columns)}</div>'
