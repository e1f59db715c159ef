"""Tells formats with the same file names apart by the keys in those files."""

from weightferry.storage import Location

DCP_INDEX = ".metadata"


def mention(file: Location, *words: str) -> bool:
    """Whether a key in a DCP index or a torch.save file contains one of the words.

    A pickle stores its keys as plain text. Searching that takes a hundredth of the time of
    unpickling it, which the format that is chosen does anyway.
    """
    from weightferry.containers import torch_file, unpickling

    if not file.is_file():
        return False
    is_index = file.name == DCP_INDEX
    data = file.read_all(unpickling.MOST_PICKLE_BYTES) if is_index else torch_file.pickle_in(file)
    return any(word.encode() in data for word in words)
