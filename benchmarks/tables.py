"""Prints Markdown tables, a row as soon as it is measured."""


def print_table(titles, rows):
    print()
    for cells in (titles, ["---"] * len(titles)):
        print("|", " | ".join(cells), "|")
    for cells in rows:
        print("|", " | ".join(cells), "|", flush=True)
