"""Reading and changing a workspace's items and secrets, on behalf of the API."""

import hmac
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import Any, Literal, NamedTuple

from wakeline.analytic.config.definition import Draft, read_yaml
from wakeline.analytic.config.settings import names_in, texts_in
from wakeline.analytic.config.yaml_edit import rewritten
from wakeline.analytic.config.yaml_file import MOST_BYTES, YamlFile
from wakeline.analytic.dead_letter.listing import Choice, listing
from wakeline.core.errors import ConfigError, suggest
from wakeline.core.folders import DATA, ENDINGS, KINDS, SETTINGS, STATE, Kind, item_files
from wakeline.core.redaction import masked_lines
from wakeline.core.syncing import replacing
from wakeline.workspace.credentials import (
    credentials_in,
    masked,
    unmasked,
    with_variables,
)
from wakeline.workspace.editing import limits
from wakeline.workspace.editing.checking import check
from wakeline.workspace.editing.destinations import check_destinations
from wakeline.workspace.editing.limits import check_cluster
from wakeline.workspace.editing.proposal import Part, Proposal
from wakeline.workspace.editing.risks import risks_of
from wakeline.workspace.errors import ConflictError, NoSuchItemError, explained
from wakeline.workspace.secrets import PREFIX
from wakeline.workspace.workspace import Workspace

# Held from looking at what is saved until it has been changed.
CHANGING = RLock()
# Of each item: the draft that was saved last, the version that it began from, and the one that it
# made. On disk, since a reply is most often lost to a restart.
_LAST_SAVES = f"{STATE}/last_saves.1"

_NAME = re.compile(r"\w[\w .-]*(?<![ .])")
_LONGEST_NAME_BYTES = 100
# As the console names them.
_PASTED_SAMPLE = re.compile(rb"\.\./data/samples/(pasted-[0-9a-z]+\.sample)")


# Items


class Shown(NamedTuple):
    text: str
    settings: dict[str, Any] | None
    version: str


def show(workspace: Workspace, kind: Kind, name: str) -> Shown:
    """With its credentials masked."""
    path = existing(workspace, kind, name)
    saved = content(path)
    text, version = saved.decode("utf-8-sig", "replace"), version_of(path, saved)
    try:
        workspace.status(kind, name)
    except NoSuchItemError:
        # Its file has only just appeared.
        workspace.reload()
    try:
        file = masked(kind, _mapping(YamlFile(path, text)))
    except ConfigError:
        return Shown(masked_lines(text), None, version)
    return Shown(file.text, file.data, version)


def written(
    workspace: Workspace, kind: Kind, name: str, text: str | None, settings: dict[str, Any] | None
) -> YamlFile:
    """The text, by default the saved one with its masks, with the settings written into it."""
    path = item_path(workspace, kind, name)
    if text is None:
        saved = _saved(path)
        text = masked(kind, saved).text if saved else ""
    file = _mapping(YamlFile(path, text.removeprefix("\ufeff")))
    return file if settings is None else _mapping(rewritten(file, settings))


def propose(
    workspace: Workspace, kind: Kind, name: str, text: str | None, settings: dict[str, Any] | None
) -> Proposal:
    file = written(workspace, kind, name, text, settings)
    file, kept = unmasked(kind, file, _saved(file.path))
    proposal = Proposal(kind, file, workspace.root, workspace.draft(name, ""), kept)

    def saved() -> Iterator[Proposal]:
        return (replace(proposal, kind=k, file=each) for k, each in _readable_files(workspace))

    check_destinations(proposal, saved())
    with proposal.explaining():
        check_cluster(proposal.data.get("cluster"), (each.data.get("cluster") for each in saved()))
    return proposal


class Guards(NamedTuple):
    """What must hold for an edit to be saved."""

    version: str | None = None
    must_be_new: bool = False
    must_be_safe: bool = False
    # Names the draft, whose own earlier save is no conflict.
    draft: str | None = None


def save(workspace: Workspace, proposal: Proposal, guards: Guards) -> bool:
    """Returns whether the item is new."""
    kind, name, path = proposal.kind, proposal.name, proposal.file.path
    if _is_repeat(workspace, proposal, guards):
        return False
    if (checked := check(workspace, proposal)).problems:
        raise checked.problems[0]
    if guards.must_be_safe and (risks := risks_of(workspace, proposal, checked)):
        messages = " ".join(dict.fromkeys(each.message for each in risks))
        raise ConflictError(messages, "only_if_safe", hint=risks[0].hint)
    with CHANGING:
        if _is_repeat(workspace, proposal, guards):
            return False
        is_new, before = not path.exists(), content(path)
        if is_new:
            check_free(workspace, kind, name)
        file, secrets = _to_store(workspace, proposal)
        if secrets:
            # An alias may have taken a variable to where none is allowed.
            moved = Proposal(kind, file, proposal.root, proposal.surroundings)
            with moved.explaining():
                moved.check_written()
            workspace.secrets.set(secrets)
        with explained(path), replacing(path.resolve()) as stream:
            stream.write(file.text.encode())
        if guards.draft:
            with suppress(OSError):
                (workspace.root / _LAST_SAVES).mkdir(exist_ok=True)
                _last_save(workspace, kind, name).write_bytes(_save_of(path, guards))
        workspace.reload()
        _drop_samples(workspace.root, before)
    return is_new


def _last_save(workspace: Workspace, kind: Kind, name: str) -> Path:
    return workspace.root / _LAST_SAVES / f"{kind}.{name}"


def _save_of(path: Path, guards: Guards) -> bytes:
    return ascii((guards.draft, guards.version, version_of(path, content(path)))).encode()


def _to_store(workspace: Workspace, proposal: Proposal) -> tuple[YamlFile, dict[str, str]]:
    # A variable that is in use and not set yet may say where another item's secret goes.
    taken = {**dict.fromkeys(secret_users(workspace), ""), **workspace.environment()}
    return with_variables(proposal.kind, proposal.file, {*proposal.kept}, taken)


def _is_repeat(workspace: Workspace, proposal: Proposal, guards: Guards) -> bool:
    """Whether it is saved already, as when a reply was lost. Refuses another's change."""
    path = proposal.file.path
    with CHANGING:
        saved = content(path)
        last = _last_save(workspace, proposal.kind, proposal.name)
        if guards.draft and content(last) == _save_of(path, guards):
            return False
        try:
            check_unchanged(path, guards.version, must_be_new=guards.must_be_new)
        except ConflictError:
            file, secrets = _to_store(workspace, proposal)
            is_stored = secrets.items() <= workspace.environment().items()
            if guards.draft and is_stored and saved == file.text.encode():
                return True
            raise
    return False


def check_free(workspace: Workspace, kind: Kind, name: str) -> None:
    """Feeds and sources share their names."""
    item_path(workspace, kind, name)
    for other in KINDS:
        is_alike = (other == "analytics") == (kind == "analytics")
        if is_alike and name in item_files(workspace.root, other):
            noun = "An analytic" if other == "analytics" else f"A {other.removesuffix('s')}"
            message = f"{noun} is already called '{name}'."
            raise ConflictError(message, "name", hint="Choose another name.")


def delete(
    workspace: Workspace, kind: Kind, name: str, version: str | None, *, discard: bool
) -> None:
    """With `discard`, also an analytic whose outputs have yet to deliver rows."""
    with CHANGING:
        path = existing(workspace, kind, name)
        check_unchanged(path, version, must_be_new=False)
        workspace.reload()
        if users := workspace.status(kind, name).used_by:
            message = f"'{name}' is used by {', '.join(users)}."
            raise ConflictError(message, hint="Change or delete those first.")
        waiting = Choice(statuses=("queued", "undelivered"))
        if (
            not discard
            and kind == "analytics"
            and any(map(len, listing(workspace.state_folder(name), waiting)))
        ):
            message = f"'{name}' has rows that are not delivered yet."
            raise ConflictError(message, "discard", hint="Send `?discard=true` to lose them.")
        before = content(path)
        with explained(path):
            for ending in ENDINGS:
                path.with_name(name + ending).unlink(missing_ok=True)
            _last_save(workspace, kind, name).unlink(missing_ok=True)
        workspace.forget(kind, name)
        _drop_samples(workspace.root, before)


def _drop_samples(root: Path, before: bytes) -> None:
    """Delete the pasted samples that an item's earlier text named, if no item names them now."""
    for name in _PASTED_SAMPLE.findall(before):
        items = (path for kind in KINDS for path in item_files(root, kind).values())
        if not any(name in content(path) for path in items):
            with suppress(OSError):
                (root / DATA / "samples" / name.decode()).unlink()


def item_path(workspace: Workspace, kind: Kind | Literal["maps"], name: str) -> Path:
    if found := item_files(workspace.root, kind).get(name):
        return found
    if len(name.encode(errors="replace")) > _LONGEST_NAME_BYTES or not _NAME.fullmatch(name):
        hint = f"A name has up to {_LONGEST_NAME_BYTES} letters, digits, spaces and `_`, `-`, `.`."
        raise ConfigError("An item cannot have this name.", "name", hint=hint)
    return workspace.root / kind / f"{name}{ENDINGS[0]}"


def existing(workspace: Workspace, kind: Kind, name: str) -> Path:
    if name not in (known := item_files(workspace.root, kind)):
        message = f"There is no {kind.removesuffix('s')} '{name}'."
        raise NoSuchItemError(message, hint=suggest(name, known))
    return known[name]


def _saved(path: Path) -> YamlFile | None:
    with suppress(ConfigError):
        return _mapping(YamlFile(path))
    return None


def _mapping(file: YamlFile) -> YamlFile:
    if isinstance(file.data, dict):
        return file
    error = ConfigError("An item is a mapping of settings, such as `type: http`.")
    error.place = str(file.path)
    raise error


def content(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(MOST_BYTES + 1)
    return b""


def version_of(path: Path, saved: bytes) -> str:
    """Of its time too, or guesses at a masked password could be tried against it."""
    with suppress(OSError):
        facts = path.stat()
        stamp = f"{facts.st_mtime_ns} {facts.st_ino}".encode()
        return hmac.digest(stamp, saved, "sha256")[:12].hex()
    return ""


def check_unchanged(path: Path, version: str | None, *, must_be_new: bool) -> None:
    if must_be_new and path.exists():
        raise ConflictError(f"'{path.stem}' already exists.", "name", hint="Choose another name.")
    if version is not None and (not version or version != version_of(path, content(path))):
        what = "changed" if path.exists() else "deleted"
        message = f"'{path.stem}' was {what} since this version. Nothing was saved."
        raise ConflictError(message, "version", hint="Read it again, and redo your edit on that.")


# Secrets


def secret_users(workspace: Workspace) -> dict[str, list[str]]:
    """By variable, the items that use it."""
    found = defaultdict(list)
    for kind, file in _readable_files(workspace):
        for name in set(names_in(file.data)):
            found[name].append(f"{kind}/{file.path.stem}")
    for name in set(names_in(getattr(read_yaml(workspace.root / SETTINGS), "data", None))):
        found[name].append(SETTINGS)
    return dict(found)


def set_secret(workspace: Workspace, name: str, value: str) -> None:
    """A new value changes the items that use it, so they are held to the API's limits again."""
    with CHANGING:
        environment = {**workspace.environment(), name: value}
        for kind, file in _readable_files(workspace):
            _check_with_secret(
                Proposal(kind, file, workspace.root, Draft(file, {}, environment)), name
            )
        workspace.secrets.set({name: value})
        workspace.reload()


def delete_secret(workspace: Workspace, name: str) -> None:
    with CHANGING:
        if name not in workspace.secrets.variables():
            raise NoSuchItemError(f"There is no secret {name}.")
        if items := secret_users(workspace).get(name):
            message = f"{name} is used by {', '.join(items)}."
            raise ConflictError(message, hint="Change or delete those first.")
        workspace.secrets.delete(name)
        workspace.reload()


def _check_with_secret(item: Proposal, variable: str) -> None:
    for part, settings in item.parts.items():
        used = set(names_in(settings))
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
            if any(name.startswith(PREFIX) for name in names_in(blamed)):
                raise item.explain(error) from None


def _check_no_redirection(item: Proposal, part: Part, variable: str) -> None:
    """A secret must not choose where a credential goes that the API cannot otherwise send."""
    settings, place = item.parts[part], part if item.kind == "analytics" else ()
    connector = limits.connector_of(part[0], settings)
    # Where the type is wrong, any setting may turn out to be the address.
    in_address = part[0] != "steps" and any(
        variable in names_in(text) and (connector is None or connector.is_address(key))
        for key, text in texts_in(settings)
    )
    is_written = any(c.key[: len(place)] == place for c in credentials_in(item.kind, item.file))
    is_ambient = not all(name.startswith(PREFIX) for name in names_in(settings))
    if in_address and (is_written or is_ambient):
        message = f"{variable} says where '{item.name}' sends a credential that is on the server."
        raise ConflictError(message, hint="Move that credential into a secret too.")


def _readable_files(workspace: Workspace) -> Iterator[tuple[Kind, YamlFile]]:
    for kind in KINDS:
        for file in map(read_yaml, item_files(workspace.root, kind).values()):
            if not isinstance(file, ConfigError) and isinstance(file.data, dict):
                yield kind, file
