"""Reads one step of torchtitan: a torch.distributed.checkpoint with the trainer's whole state."""

from dataclasses import dataclass, replace
from typing import ClassVar

from weightferry import side_files
from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.containers.documents import read_json
from weightferry.dialects.hf import config
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.native import names
from weightferry.dialects.native.torchtitan import Torchtitan
from weightferry.findings import Findings
from weightferry.formats import plain_dcp
from weightferry.formats.folders import file_of, folder_of
from weightferry.formats.interface import Source, SourceFormat
from weightferry.formats.native.torchtitan_optimizer import TorchtitanAdam
from weightferry.formats.trainers.optimizer.adam import Weights
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location


@dataclass(frozen=True, kw_only=True)
class TorchtitanStep(SourceFormat):
    """A folder such as `step-1000`."""

    read_options: ClassVar = frozenset({"config"})

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        folder = folder_of(location)
        file, configs = file_of(options.config or folder, config.NAME), {}
        if options.config or file.is_file():
            configs[config.NAME] = ConfigFile(read_json(file), file)
        state = StateDict(where=folder, configs=configs, files=side_files.collect(folder, findings))
        checkpoint = DistributedCheckpoint(folder)
        for key, tensor in plain_dcp.read_weights(checkpoint, findings).items():
            state.add(names.plain(key), tensor, key)
        if any(key.startswith("optimizer.state.") for key in checkpoint.keys):
            optimizer = TorchtitanAdam(checkpoint, Weights(folder, state.tensors, {}))
            state = replace(state, saved_training=optimizer)
        return Source(
            state=state,
            dialect=Torchtitan(),
            format="torchtitan",
            folder=folder,
            container="torch.distributed.checkpoint",
        )


TORCHTITAN = TorchtitanStep()
