"""The CSV files in docs/figures, which the benchmarks write one row at a time."""

import csv
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "docs" / "figures"


def read(table: str) -> list[dict[str, str]]:
    path = FOLDER / f"{table}.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def record(table: str, key: Mapping[str, str], figures: Mapping[str, object]) -> None:
    """Print a row, and store it in place of the one with the same `key`, so that a run can cover a few."""
    print(*key.values(), *(f"{name}: {cell}" for name, cell in figures.items()), sep="  ", flush=True)
    rows = {tuple(row.get(name) for name in key): row for row in read(table)}
    rows[tuple(key.values())] = {**key, **figures}
    columns = dict.fromkeys(name for row in rows.values() for name in row)
    with (FOLDER / f"{table}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())


def percent(error: float) -> str:
    """An error that is infinite stands for an output with a NaN."""
    return f"{error:.2%}".replace("inf%", "NaN")
