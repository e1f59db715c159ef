"""The report of `convert`: what needs attention, then what was done, then how to load it."""

import re

from weightferry import Report
from weightferry.cli.output import say_command, say_heading, say_items, say_list, say_python
from weightferry.errors import some
from weightferry.units import MIB, format_size

# A program and its first argument. Python starts with an import, an assignment or a call.
_SHELL_COMMAND = re.compile(r"(?!from |import )[\w./-]+ (?!=)")


def show(report: Report) -> None:
    _show_what_needs_attention(report)
    _show_what_was_done(report)
    if code := report.how_to_load:
        say_heading("Load it with:")
        (say_command if _SHELL_COMMAND.match(code) else say_python)(code)


def _show_what_needs_attention(report: Report) -> None:
    warnings = list(report.warnings)
    if report.missing_disk_bytes:
        warnings.insert(0, f"The disk is too small by {format_size(report.missing_disk_bytes)}.")
    say_list("Warnings", warnings, "warning")
    say_list("Would leave behind" if report.dry_run else "Left behind", report.losses, "warning")
    say_list("Would replace" if report.dry_run else "Replaced", _shortened(report.replaced))
    say_list("Would remove" if report.dry_run else "Removed", _shortened(report.removed), "warning")


def _show_what_was_done(report: Report) -> None:
    size = f"{len(report.files):,} files, {format_size(report.bytes)}"
    route = f"{report.parameters:,} parameters from {report.source_format} to {report.format}"
    if not report.files:  # --iteration all
        say_heading(f"Nothing new to write to {report.destination}.")
    elif report.dry_run:
        say_heading(f"Would write {report.destination}: {size}.")
        memory = f"{report.max_memory // MIB} MiB"
        say_items([f"It would convert {route}, on {report.threads} threads in at most {memory}."])
    else:
        say_heading(f"Wrote {report.destination}: {size} in {report.seconds:.1f} s.", "good")
        say_items([f"Converted {route}."])

    done = []
    if report.verified:
        done.append("Verified: it was read back, and every value is as it should be.")
    if report.shared_bytes:
        shared = format_size(report.shared_bytes)
        done.append(f"{shared} of it shares the source's blocks, and takes no new disk space.")
    if report.resumed_bytes:
        done.append(f"An earlier run had written {format_size(report.resumed_bytes)} of it.")
    done += (note for note in report.notes if note not in report.warnings)
    if report.side_files:
        done.append(
            f"{'It would copy' if report.dry_run else 'Copied'} {some(report.side_files, 20)}."
        )
    say_items(done)
    if skipped := [what for what in report.left_behind if what not in report.losses]:
        say_items([f"Not needed in the output: {'; '.join(skipped)}."], "minor")
    if report.dry_run:
        files = [f"{name} ({format_size(size)})" for name, size in report.files.items()]
        say_list("Files", _shortened(files))


def _shortened(lines: list[str]) -> list[str]:
    """A large model has hundreds of shards. --json lists them all."""
    if len(lines) <= 20:
        return lines
    return [*lines[:10], f"... and {len(lines) - 19:,} more, which --json lists", *lines[-9:]]
