"""The command, with each slab dropped once it is filled. Its output files hold no data."""

from weightferry import cli
from weightferry.storage import disk

disk.write = lambda path, offset, data: None
cli.main()
