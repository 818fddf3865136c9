"""What the generators share."""


def table(headings, rows):
    """A column that is empty in every row is left out."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    headings, *rows = zip(*columns, strict=True)
    cells = ([str(cell).replace("|", "∣") for cell in line] for line in [headings, *rows])
    first, *others = (f"| {' | '.join(line)} |\n" for line in cells)
    return "".join([first, "|---" * len(headings) + "|\n", *others])
