"""`weightferry formats`."""

import click

from weightferry.cli.options import json_option
from weightferry.cli.output import say_heading, say_json, say_table
from weightferry.formats import ENTRIES, SOURCES


@click.command("formats")
@json_option
def command(as_json: bool) -> None:
    """List the formats and model families that can be read and written."""
    from weightferry.dialects.hf.families import by_model_type

    summaries = dict(sorted((entry.name, entry.summary) for entry in ENTRIES))
    sources = {entry.name: entry.summary for entry in SOURCES}
    if as_json:
        say_json({"formats": summaries, "sources": sources, "families": list(by_model_type())})
    else:
        say_heading("These formats are read and written:")
        say_table(summaries.items(), indent="  ")
        say_heading("These are only read:")
        say_table(sources.items(), indent="  ")
        say_heading("Model families:")
        say_table([(", ".join(by_model_type()),)], indent="  ")
