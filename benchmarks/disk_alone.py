"""The least that storing so many bytes takes, with nothing to read: disk_alone.py FOLDER BYTES"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from weightferry.storage import disk
from weightferry.storage.memory import allocate

path, size, slab = Path(sys.argv[1]) / "file", int(sys.argv[2]), allocate(1 << 22).data
slab[:] = os.urandom(len(slab))
disk.create(path, size)
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda offset: disk.write(path, offset, slab), range(0, size, len(slab))))
disk.flush(path)
