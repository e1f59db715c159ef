"""Output as single files in a folder that holds other things, which stay as they are."""

import filecmp
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from weightferry.api.convert import convert
from weightferry.errors import StorageError, UsageError, some
from weightferry.pipeline.report import Report
from weightferry.storage import Address


def convert_to_files(source: Address, paths: Mapping[str, Path], **options: Any) -> Report:
    """Convert, and keep only the output files that `paths` names. The last holds the weights."""
    *_, weights = paths.values()
    overwrite = options.pop("overwrite", False)
    if weights.exists() and not overwrite:
        raise _exists(weights)
    replaced = [path.name for path in paths.values() if overwrite and path.exists()]
    staging = weights.with_name(f".{weights.name}.weightferry")
    report = convert(source, staging, overwrite=True, **options)
    if not report.dry_run:
        try:
            _move({staging / name: path for name, path in paths.items()}, overwrite=overwrite)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    files = {path.name: report.files[name] for name, path in paths.items()}
    others = f"{some(name for name in report.files if name not in paths)} (to restore: --base)"
    how_to_load = report.how_to_load
    for name, path in paths.items():
        how_to_load = how_to_load.replace(f"{report.destination}/{name}", str(path))
    return msgspec.structs.replace(
        report,
        destination=str(weights.parent),
        files=files,
        side_files=[],
        replaced=replaced,
        removed=[],
        bytes=sum(files.values()),
        left_behind=[*report.left_behind, others],
        losses=[*report.losses, others],
        how_to_load=how_to_load,
    )


def write_text(path: Path, text: str, *, overwrite: bool) -> None:
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".weightferry-", dir=path.parent) as staging:
            (staged := Path(staging, path.name)).write_text(text, encoding="utf-8")
            _move({staged: path}, overwrite=overwrite)


def _move(moves: Mapping[Path, Path], *, overwrite: bool) -> None:
    for staged, path in moves.items():
        with _writing(path):
            if path.exists() and not overwrite and not filecmp.cmp(staged, path, shallow=False):
                raise _exists(path)
    for staged, path in moves.items():
        with _writing(path):
            staged.replace(path)


def _exists(path: Path) -> UsageError:
    return UsageError(f"{path} exists. Name another --output-dir, or pass --overwrite.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Check the folder, or name another."
        ) from error
