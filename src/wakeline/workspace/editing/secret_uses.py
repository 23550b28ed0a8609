"""Setting and deleting secrets, with an eye on the items that use them."""

from collections import defaultdict
from collections.abc import Iterator

from wakeline.analytic.defining.draft import Draft, read
from wakeline.analytic.defining.variables import names_in
from wakeline.analytic.defining.yaml_file import YamlFile
from wakeline.core.errors import ConfigError
from wakeline.core.folders import KINDS, Kind, item_files
from wakeline.workspace.editing import limits
from wakeline.workspace.editing.credentials import credentials_in
from wakeline.workspace.editing.files import CHANGING
from wakeline.workspace.editing.proposal import Part, Proposal
from wakeline.workspace.errors import ConflictError, NoSuchItemError
from wakeline.workspace.secrets import PREFIX
from wakeline.workspace.workspace import Workspace

_ADDRESSES = {"url", "path", "host", "port", "brokers", "to", "token_url", "endpoint", "account"}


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
        if variable in used:
            _check_no_redirection(item, part, variable)
        # One that still lacks another variable is checked when that is set.
        if variable not in used or not used <= item.surroundings.environment.keys():
            continue
        try:
            item.built(part, settings)
        except ConfigError as error:
            # A setting with no secret in it was written on disk, and is no fault of this one.
            blamed = settings.get(error.key[2], settings) if error.key[2:] else settings
            if any(name.startswith(PREFIX) for name in _names_in(blamed)):
                raise item.explain(error) from None


def _check_no_redirection(item: Proposal, part: Part, variable: str) -> None:
    """A secret must not choose where a credential goes that the API cannot otherwise send."""
    settings, place = item.parts[part], part if item.kind == "analytics" else ()
    in_address = any(
        variable in names_in(text) and not _ADDRESSES.isdisjoint(key)
        for key, text in limits.texts_in(settings)
    )
    is_written = any(c.key[: len(place)] == place for c in credentials_in(item.kind, item.file))
    is_ambient = not all(name.startswith(PREFIX) for name in _names_in(settings))
    if in_address and (is_written or is_ambient):
        message = f"{variable} says where '{item.name}' sends a credential that is on the server."
        raise ConflictError(message, hint="Move that credential into a secret too.")


def _files(workspace: Workspace) -> Iterator[tuple[Kind, YamlFile]]:
    for kind in KINDS:
        for file in map(read, item_files(workspace.root, kind).values()):
            if not isinstance(file, ConfigError) and isinstance(file.data, dict):
                yield kind, file


def _names_in(data: object) -> set[str]:
    return {name for _, text in limits.texts_in(data) for name in names_in(text)}
