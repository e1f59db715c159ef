"""What every format asks of the file or folder that the user has named."""

import re

from weightferry.storage import Location

_MODEL_FILES = re.compile(r"(pytorch_|adapter_)?model(-.+)?\.(safetensors|bin)(\.index\.json)?")


def folder_of(location: Location) -> Location:
    return location if location.is_dir() else location.parent


def file_of(location: Location, name: str) -> Location:
    """The file itself, or the one of this name in a folder."""
    return location / name if location.is_dir() else location


def holds_model(folder: Location) -> bool:
    """Whether transformers or peft has saved weights in it."""
    return any(map(_MODEL_FILES.fullmatch, folder.names()))


def is_not_model_folder(location: Location) -> bool:
    """A trainer's step or Mistral's release may hold transformers' form too, which comes first."""
    return not location.is_dir() or not holds_model(location)
