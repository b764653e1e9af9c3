"""Holds one backend's column of the ops page to its results."""

from pathlib import Path

from ferrule.conformance import table


def assert_column_is_current(backend, report):
    def column(page):
        lines = page.split("## Tolerances")[0].splitlines()
        rows = [[cell.strip() for cell in row.split("|")] for row in lines if row.startswith("| ")]
        return [row[rows[0].index(backend)] for row in rows]

    written = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    assert column(written) == column(table.page({backend: report}))
