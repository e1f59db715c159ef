"""Megatron-DeepSpeed's float32 masters, which ZeRO divides among the data-parallel ranks."""

from collections.abc import Callable, Iterator

from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.findings import Findings
from weightferry.formats.masters import NOT_TAKEN, check_of, report_absent, report_taken
from weightferry.formats.megatron.rank_reader import Chunk, SavedShard
from weightferry.formats.trainers.zero_files import ZeroStep
from weightferry.mapping.wrappers import unwrapped
from weightferry.plan import Check
from weightferry.state_dict import Shard
from weightferry.storage import Location
from weightferry.tensors.arithmetic import cast


def with_masters(
    chunks: list[Chunk],
    folder: Location,
    layout: Layout,
    rename: Callable[[str], str],
    findings: Findings,
    *,
    unrounded: bool,
) -> list[Chunk]:
    """Each tensor rank's weights, with the masters in their place if those are wanted.

    At stage 3 there are no other weights, so the masters are taken anyway, and rounded as they ran.
    """
    first = ZeroStep(folder, 0)
    # Without ZeRO, the bfloat16 optimizer does not say which parameters its masters are.
    if not first.is_stage_3 and not (unrounded and first.has_optimizer and first.shapes):
        report_absent(findings, wanted=unrounded)
        return chunks

    taken = [dict(chunk) for chunk in chunks]
    # The last stage has a copy of a tied embedding, and the first stage's must win.
    for mp_rank in reversed(range(layout.tp * layout.pp)):
        step = ZeroStep(folder, mp_rank)
        masters = step.masters()
        for key, shape in step.shapes.items():
            master = masters[key].reshape(shape)
            if not unrounded:
                master = cast(master, next(iter(step.model.module.values()), master).dtype)
            name = Name.parse(rename(unwrapped(key)))
            taken[mp_rank % layout.tp][name] = SavedShard(Shard(master, folder), key)
    if unrounded:
        report_taken(_checks(chunks, taken, folder), findings)
    else:
        findings.note(
            f"{NOT_TAKEN} ZeRO stores only master weights, so those were rounded as in the run."
        )
    return taken


def _checks(ran: list[Chunk], taken: list[Chunk], folder: Location) -> Iterator[Check]:
    for weights, masters in zip(ran, taken, strict=True):
        for name, (weight, key) in weights.items():
            master = masters[name].shard.tensor
            if master is not weight.tensor and master.shape == weight.tensor.shape:
                yield check_of(master, weight.tensor, key, folder)
