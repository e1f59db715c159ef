"""Reads a checkpoint of any release: finds its two files, and which release they are of."""

from weightferry.containers.documents import read_yaml
from weightferry.errors import UsageError, some
from weightferry.formats import side_files
from weightferry.formats.cerebras import mdl, names, params, settings
from weightferry.formats.cerebras.params import Params
from weightferry.formats.cerebras.releases import NEWEST, OLDEST, RELEASES, Release
from weightferry.formats.interface import ReadOptions, Source
from weightferry.model import Architecture, Findings, Model
from weightferry.storage import Location

ECOSYSTEM = "cerebras"


def read(
    location: Location, asked: Release | None, options: ReadOptions, findings: Findings
) -> Source:
    file = _find_weights(location) if location.is_dir() else location
    contents = mdl.read(file)
    first, *others = _find_params(file, contents, options.config)

    recorded = Release.parse(contents.latest("version"))
    release = asked or recorded
    bounds = (release, release) if release else (OLDEST, contents.saver or NEWEST)
    architecture = _architecture(first, release, bounds, options, findings)
    if not release and not contents.saver:
        first.require_one_window(findings, options.corrections)
    rivals = [(p, p.architecture(*bounds, Findings(), options.corrections)) for p in others]
    params.require_agreement([(first, architecture), *rivals])

    weights = names.read(
        contents.weights, architecture, file, findings, pruned_are_nan=first.pruned_are_nan
    )
    if contents.other_sections:
        findings.leave_behind(f"the state of training: {some(contents.other_sections)}")
    model = Model(
        architecture,
        weights,
        side_files.collect(file.parent, findings),
        family=_family(first),
        native_settings={ECOSYSTEM: first.native(options.corrections)},
    )
    known = release or contents.saver or (OLDEST if "use_rms_norm" in first.values else None)
    name = str(known) if known in RELEASES else ECOSYSTEM
    return Source(model=model, format=name, folder=file.parent, container=contents.container)


def read_config(
    file: Location, asked: Release | None, options: ReadOptions, findings: Findings
) -> Model:
    found = Params.of(read_yaml(file), file)
    bounds = asked or OLDEST, asked or NEWEST
    architecture = _architecture(found, asked, bounds, options, findings)
    if not asked:
        found.require_one_window(findings, options.corrections)
    return Model(
        architecture,
        {},
        family=_family(found),
        native_settings={ECOSYSTEM: found.native(options.corrections)},
    )


def _architecture(
    found: Params,
    release: Release | None,
    bounds: tuple[Release, Release],
    options: ReadOptions,
    findings: Findings,
) -> Architecture:
    architecture = found.architecture(*bounds, findings, options.corrections)
    if release:
        found.refuse_ignored(release, findings, options.corrections)
    if found.other_sections:
        findings.leave_behind(f"other sections of the params: {some(found.other_sections, 12)}")
    return architecture


def _family(found: Params) -> str | None:
    """Not `llama`, under which the Model Zoo runs whatever has no name of its own."""
    name = str(found.values.get("name")).lower()
    return name if name in settings.FAMILIES[1:] else None


def _find_weights(folder: Location) -> Location:
    found = [n for n in folder.names() if n.lower().endswith(".mdl") and not n.startswith(".")]
    if len(found) != 1:
        raise UsageError(
            f"{folder} holds {some(found) or 'no .mdl file'}. Name one .mdl file as the source."
        )
    return folder / found[0]


def _find_params(file: Location, contents: mdl.Contents, given: Location | None) -> list[Params]:
    """All that could describe these weights. They must agree."""
    if given:
        return [Params.of(read_yaml(given), given)]
    embedded = contents.params()
    inside = []
    if embedded and params.describes_a_model(embedded):
        inside.append(Params.of(embedded, f"the params embedded in {file}"))
    if found := params.beside(file.parent, lenient=bool(inside)) + inside:
        return found
    raise UsageError(
        f"{file} has no params inside it and no params YAML beside it. Name one with --config."
    )
