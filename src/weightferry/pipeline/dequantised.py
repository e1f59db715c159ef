"""The values of a quantised source, for the commands that use them and write no checkpoint."""

from dataclasses import replace

from weightferry import codecs
from weightferry.errors import DamagedError, RefusedError
from weightferry.mapping.typed_config import Corrections
from weightferry.pipeline.input import Input
from weightferry.state_dict import StateDict
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.quantised import Quantised


def dequantised(found: Input) -> Input:
    """The source with float32 values in the place of its codes and scales, of any family.

    What no codec can decode stays as it is stored.
    """
    try:
        state, _ = codecs.decode(found.source.state, Corrections(), found.findings)
    except (DamagedError, RefusedError):
        return found
    return replace(found, source=replace(found.source, state=state), quantisation=None)


def rounded_like(state: StateDict, other: StateDict) -> StateDict:
    """Dequantised values take the type that the other side has, as they would in a conversion."""
    rounded = {
        name: cast(tensor, theirs.dtype)
        for name, tensor in state.tensors.items()
        if isinstance(tensor, Quantised)
        and (theirs := other.tensors.get(name))
        and theirs.dtype in FLOATS
    }
    return replace(state, tensors=state.tensors | rounded)
