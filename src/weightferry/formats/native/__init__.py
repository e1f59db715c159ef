"""Sources whose tensors have the names of the model's own code, and not those of transformers."""

from weightferry.formats.entry import Entry

SOURCES: tuple[Entry, ...] = ()
