"""Says which shard each tensor is read from, where an index and its shards disagree.

transformers takes only the names of the files from an index, so such folders are in use.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

import msgspec

from weightferry.containers.documents import MOST_JSON_BYTES, parsing, read_json
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.storage import Location
from weightferry.tensors import Tensor


class ShardIndex:
    """A `*.index.json`. `places` has the shard that it gives for each tensor."""

    def __init__(self, file: Location) -> None:
        self._file = file
        with parsing(file, "shard index"):
            stated = msgspec.convert(read_json(file, MOST_JSON_BYTES)["weight_map"], dict[str, str])
        plain = {shard: str(PurePosixPath(shard)) for shard in set(stated.values())}
        self.places = {name: plain[shard] for name, shard in stated.items()}
        self.shards = {
            shard: file.parent.inside(shard, file) for shard in sorted(set(plain.values()))
        }

    def choose(
        self, held: Mapping[str, Mapping[str, Tensor]], findings: Findings
    ) -> dict[str, Tensor]:
        """Of several copies the index decides: a file that patches a tensor leaves the old one."""
        tensors: dict[str, Tensor] = {}
        elsewhere: dict[str, list[str]] = defaultdict(list)  # the shards that the index omits
        for shard, content in held.items():
            for name, tensor in content.items():
                if self.places.get(name) == shard:
                    tensors[name] = tensor
                else:
                    elsewhere[name].append(shard)
        if old := [f"{n} in {some(shards)}" for n, shards in elsewhere.items() if n in tensors]:
            findings.leave_behind(
                f"second copies of tensors, which the index does not use: {some(old, 3)}"
            )
        if strays := {n: shards for n, shards in elsewhere.items() if n not in tensors}:
            tensors |= {n: held[self._only_one(n, shards)][n] for n, shards in strays.items()}
            findings.note(
                f"{self._file.name} does not say where {some(strays, 3)} can be found, so all of "
                "its shards were searched, as in transformers 5."
            )
        return tensors

    def _only_one(self, name: str, shards: list[str]) -> str:
        if len(shards) > 1:
            raise DamagedError(
                self._file,
                f"{name} is in {some(shards)}, and the index chooses none of them",
                "In its weight_map, give that tensor the file to read it from.",
            )
        return shards[0]

    def require_listed(
        self, tensors: Mapping[str, Tensor], is_spare: Callable[[str], bool], findings: Findings
    ) -> None:
        """No later stage would miss a tensor of a tower, or of a model without a family."""
        absent = [name for name in self.places if name not in tensors]
        if lost := [name for name in absent if not (findings.drops(name) or is_spare(name))]:
            listed = some((f"{name} ({self.places[name]})" for name in lost), 3)
            raise DamagedError(
                self._file,
                f"it lists tensors that its shards lack: {listed}",
                "Download the checkpoint again. If the model does not need them, pass --drop GLOB, "
                f"as in --drop {shlex.quote(lost[0])}.",
            )
        if absent:
            findings.skip(f"names in {self._file.name} that no shard has: {some(absent, 3)}")
