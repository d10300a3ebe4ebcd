"""Write Markdown."""

import re

Row = dict[str, str]  # by column


def text(name: str) -> str:
    """A name from a user, on one line and with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(name.split()))


def table(rows: list[Row]) -> str:
    columns = list(rows[0])
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
