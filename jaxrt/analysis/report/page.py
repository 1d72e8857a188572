"""A report as one HTML file."""

from importlib.resources import files
from string import Template

from ...io.files import PathLike, atomic_path
from .records import Report


def write_page(report: Report, path: PathLike) -> None:
    html, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    )
    # Names reach the page only as JSON, in which no "<" can then end the element, and the script makes text.
    page = Template(html).substitute(
        style=style, script=script, report=report.to_json().replace("<", r"\u003c")
    )
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
