"""report.html: one file that needs no network and runs no script."""

from toolkit.report import tables, words
from toolkit.report.overview import Overview

MARK = '<meta name="generator" content="wtk">'


def render(overview: Overview) -> str:
    import jinja2

    from toolkit.report import charts

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    return template.render(overview=overview, charts=charts, tables=tables, words=words)
