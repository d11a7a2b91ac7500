"""report.html: one file that needs no network and runs no script."""

from toolkit.records import formatting
from toolkit.report import tables
from toolkit.report.comparison import Overview
from toolkit.report.document import NARROW, WIDE, Sheet

MARK = '<meta name="generator" content="wtk">'


def render(overview: Overview | Sheet) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if isinstance(overview, Sheet):
        return environment.get_template("sheet.html").render(sheet=overview, widths=(WIDE, NARROW))
    from toolkit.report import charts

    template = environment.get_template("page.html")
    return template.render(
        overview=overview, charts=charts, widths=(WIDE, NARROW), tables=tables, words=formatting
    )
