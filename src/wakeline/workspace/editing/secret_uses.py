"""Setting and deleting secrets, with an eye on the items that use them."""

from collections import defaultdict
from collections.abc import Iterator

from wakeline.analytic.draft import Draft, read
from wakeline.analytic.variables import names_in
from wakeline.analytic.yaml_file import YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import KINDS, Kind, item_files
from wakeline.workspace.editing import limits
from wakeline.workspace.editing.files import CHANGING
from wakeline.workspace.editing.proposal import Proposal
from wakeline.workspace.errors import ConflictError, NoSuchItemError
from wakeline.workspace.workspace import Workspace


def users(workspace: Workspace) -> dict[str, list[str]]:
    """By variable, the items that use it."""
    found = defaultdict(list)
    for kind, file in _files(workspace):
        for name in _names_in(file.data):
            found[name].append(f"{kind}/{file.path.stem}")
    return dict(found)


def set_secret(workspace: Workspace, name: str, value: str) -> None:
    """A new value changes the items that use it, so they are held to the API's limits again."""
    with CHANGING:
        environment = {**workspace.environment(), name: value}
        for kind, file in _files(workspace):
            _check(Proposal(kind, file, workspace.root, Draft(file, {}, environment)), name)
        workspace.secrets.set({name: value})
        workspace.reload()


def delete_secret(workspace: Workspace, name: str) -> None:
    with CHANGING:
        if name not in workspace.secrets.variables():
            raise NoSuchItemError(f"There is no secret {name}.")
        if items := users(workspace).get(name):
            message = f"{name} is used by {', '.join(items)}."
            raise ConflictError(message, hint="Change or delete those first.")
        workspace.secrets.delete(name)
        workspace.reload()


def _check(item: Proposal, variable: str) -> None:
    for part, settings in item.parts.items():
        used = _names_in(settings)
        # One that still lacks another variable is checked when that is set.
        if variable in used and used <= item.surroundings.environment.keys():
            with item.explaining():
                item.built(part, settings)


def _files(workspace: Workspace) -> Iterator[tuple[Kind, YamlFile]]:
    for kind in KINDS:
        for file in map(read, item_files(workspace.root, kind).values()):
            if not isinstance(file, ConfigError) and isinstance(file.data, dict):
                yield kind, file


def _names_in(data: object) -> set[str]:
    return {name for _, text in limits.texts_in(data) for name in names_in(text)}
