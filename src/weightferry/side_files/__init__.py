"""The files that travel with the weights: tokenizer, chat template, processors, code and licence.

Only what the model needs is taken: the known names, and the files that its configs name.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from weightferry.containers.documents import MOST_JSON_BYTES
from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.plan import OutputFile
from weightferry.side_files import cited, known, links, originals, sidecar
from weightferry.side_files.known import is_licence, is_side_file, is_tokenizer_file
from weightferry.storage import Location
from weightferry.tensors import Stored, Tensor
from weightferry.tensors.in_memory import InMemory

__all__ = [
    "collect",
    "is_licence",
    "is_side_file",
    "is_tokenizer_file",
    "lay_out",
    "names_in",
    "of_tokenizer",
    "take",
    "without_unused_code",
]


def collect(
    folder: Location,
    findings: Findings | None = None,
    *,
    checkpoint: Location | None = None,
    config: object = None,
    tokenizer_only: bool = False,
) -> dict[str, Tensor]:
    """The side files in `folder`, by their paths within it.

    `checkpoint` is the folder that holds config.json or weightferry.json, if that is not `folder`.
    Links may not lead out of it. `config` is the model's config, if the caller has read it.
    """
    if not folder.is_dir():
        return {}
    checkpoint, files = checkpoint or folder, dict[str, Tensor]()
    for name in _names(folder, checkpoint, config, tokenizer_only=tokenizer_only):
        files |= take(folder / name, name, checkpoint, findings)
    return originals.restored(files, _read(folder, checkpoint, originals.RECORD))


def take(
    file: Location, name: str, checkpoint: Location, findings: Findings | None
) -> dict[str, Tensor]:
    """`file` as the side file `name`, or nothing if it is a link that may not be followed."""
    if links.may_follow(file, checkpoint, name):
        file.refuse_lfs_pointer()
        return {name: Stored.bytes_of(file)}
    if not is_licence(name):
        _ = file.size  # a link that leads nowhere is a missing file, and this says so
    if findings:
        findings.leave_behind(
            f"{name}, which links out of the checkpoint. To keep it, put a copy in the link's place"
        )
    return {}


def names_in(folder: Location) -> list[str]:
    """The paths of the side files of the checkpoint in `folder`, but for its licences."""
    names = _names(folder, folder, None, tokenizer_only=False)
    return [name for name in names if not is_licence(name)]


def without_unused_code(
    files: Mapping[str, Tensor], config: object, findings: Findings
) -> dict[str, Tensor]:
    """`files` without the code that neither `config` nor any of them names any longer."""
    if not any(name.endswith(".py") for name in files):
        return dict(files)
    read = partial(_content, files)
    named = cited.by_tokenizer(read) | cited.by_model(config, read)
    modules = cited.module_folders(read)
    needed = {
        name: file
        for name, file in files.items()
        if is_side_file(name) or name in named or name.rpartition("/")[0] in modules
    }
    if unused := sorted(files.keys() - needed.keys()):
        findings.leave_behind(f"code files that the output's config does not use: {some(unused)}")
    return needed


def of_tokenizer(files: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `files` that make up the tokenizer, with its code and what that names."""
    named = cited.by_tokenizer(partial(_content, files))
    return {name: file for name, file in files.items() if is_tokenizer_file(name) or name in named}


def lay_out(files: Mapping[str, Tensor], folder: str = "") -> list[OutputFile]:
    return [
        OutputFile(folder + name, content.data if isinstance(content, InMemory) else content)
        for name, content in sorted(files.items())
    ]


def _names(
    folder: Location, checkpoint: Location, config: object, *, tokenizer_only: bool
) -> list[str]:
    read, listed = partial(_read, folder, checkpoint), folder.names()
    for inner in [inner for inner, sign in known.FOLDERS.items() if sign in listed]:
        listed += _paths_under(folder, inner)
    names = set(filter(is_tokenizer_file if tokenizer_only else is_side_file, listed))
    named = cited.by_tokenizer(read)
    if not tokenizer_only:
        named |= cited.by_model(config or _recorded_config(checkpoint), read)
        for module in cited.module_folders(read):
            inside = _paths_under(folder, module)
            names |= {path for path in inside if known.is_module_file(path[len(module) + 1 :])}
    names = {name for name in names if not (folder / name).is_dir()}
    return sorted(names | {name for name in named if (folder / name).is_file()})


def _paths_under(folder: Location, path: str, depth: int = 2) -> Iterator[str]:
    if depth and (folder / path).is_dir():
        for name in (name for name in (folder / path).names() if not name.startswith(".")):
            yield f"{path}/{name}"
            yield from _paths_under(folder, f"{path}/{name}", depth - 1)


def _read(folder: Location, checkpoint: Location, name: str) -> bytes:
    file = folder / name
    if file.is_file() and file.size <= MOST_JSON_BYTES and links.may_follow(file, checkpoint, name):
        return file.read(0, file.size)
    return b""


def _content(files: Mapping[str, Tensor], name: str) -> bytes:
    fits = name in files and files[name].nbytes <= MOST_JSON_BYTES
    return files[name].read().tobytes() if fits else b""


def _recorded_config(checkpoint: Location) -> object:
    """config.json and weightferry.json, which holds the config beside every other format."""
    read = partial(_read, checkpoint, checkpoint)
    return {name: cited.document(read, name) for name in ("config.json", sidecar.NAME)}
