"""Each part's results as Markdown: its figures, then each target and whether it was met."""

import re

from benchmarks import (
    cameras,
    crowds,
    endurance,
    load,
    media_table,
    peers_table,
    sizes,
    starting,
    tasks,
    tiles,
    verdict,
)

_FIGURES = {
    "peers": peers_table,
    "media": media_table,
    "load": load,
    "tiles": tiles,
    "sizes": sizes,
    "crowds": crowds,
    "tasks": tasks,
}
TARGETS = {part: module.targets for part, module in _FIGURES.items()} | {
    "endurance": endurance.targets,
    "cameras": cameras.targets,
    "verdict": verdict.targets,
    "thorough": verdict.targets,
    "candidates": verdict.targets_of_candidates,
    "start": starting.targets,
    "ranges": starting.targets_of_ranges,
}
_BLOCK = re.compile(r"(<!-- benchmark: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(headers, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def render(part, run):
    """`run` has the part's figures under "found", and the GPU's name."""
    tables, found = [], run["found"]
    if figures := _FIGURES.get(part):
        tables.append((figures.HEADERS, list(figures.rows(found))))
    verdicts = [[*cells, "yes" if met else "**no**"] for *cells, met in TARGETS[part](found)]
    tables.append(([f"On the {run['gpu']}", "Measured", "Target", "Met"], verdicts))
    return "\n\n".join(_table(headers, rows) for headers, rows in tables if rows)


def fill(page, results):
    """The page's text, with the tables between each measured part's two comments replaced."""

    def block(match):
        opening, part, closing = match.groups()
        return f"{opening}{render(part, results[part])}\n{closing}" if part in results else match[0]

    return _BLOCK.sub(block, page)
