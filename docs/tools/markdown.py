"""What the generators share."""


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([str(cell).replace("|", "∣") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
