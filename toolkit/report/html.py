"""report.html: one file that needs no network and runs no script."""

from toolkit.report.document import NARROW, WIDE, Document

MARK = '<meta name="generator" content="wtk">'


def render(document: Document) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("toolkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(document=document, widths=(WIDE, NARROW))
