"""What trainers save of a transformers model: Hugging Face's names, divided among ranks."""

from weightferry.formats.entry import Entry

SOURCES: tuple[Entry, ...] = ()
