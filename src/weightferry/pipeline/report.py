"""What `convert` returns."""

import msgspec


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """What a conversion did, or with `dry_run` would do."""

    source: str
    source_format: str
    destination: str
    format: str
    dry_run: bool
    verified: bool
    parameters: int
    files: dict[str, int]  # sizes by relative path
    side_files: list[str]  # the tokenizer and other files that were copied along
    replaced: list[str]  # files in the destination that got new content, with `overwrite`
    removed: list[str]  # files of the earlier checkpoint there that the new one does not have
    bytes: int
    missing_disk_bytes: int  # more than zero only in a dry run
    resumed_bytes: int  # taken over from a run that was cut short
    shared_bytes: int  # of `bytes`, those that are the source's own blocks and take no new space
    threads: int
    max_memory: int
    seconds: float
    notes: list[str]
    warnings: list[str]  # of `notes`, those that the user must know or act on
    left_behind: list[str]
    losses: list[str]  # of `left_behind`, all but a framework's bookkeeping
    how_to_load: str
