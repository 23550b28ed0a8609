"""The one file that holds a workspace's tokens and secrets. Only its owner can read it."""

import hmac
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock

from pydantic import BaseModel, SecretStr, ValidationError

from wakeline.connectors.http.tokens import VARIABLE, digest, matches
from wakeline.core.errors import RunError
from wakeline.core.folders import STATE
from wakeline.core.syncing import replacing
from wakeline.workspace.errors import explained
from wakeline.workspace.people.roles import MAIN, Caller
from wakeline.workspace.status import Report

PREFIX = "WAKELINE_SECRET_"
# In version 1 no token had a scope or an expiry. A release that ignores those must refuse the file.
FORMAT_VERSION = 2


class ReadToken(Report):
    """A token that can only read layers, or only `/metrics`."""

    id: str
    label: str
    issued: datetime
    layers: tuple[str, ...] | None = None
    """The only layers that it reads. Null for all."""
    metrics: bool = False
    """Whether it reads `/metrics`."""
    expires: datetime | None = None


class _SecretsFile(BaseModel):
    version: int = FORMAT_VERSION
    token: str | None = None
    secrets: dict[str, str] = {}
    # By digest: a read token is shown once, when it is issued, and is kept nowhere.
    read_tokens: dict[str, ReadToken] = {}


class Secrets:
    """Thread-safe."""

    def __init__(self, root: Path) -> None:
        self._path = root / STATE / "secrets.json"
        self._lock, self._seed = Lock(), secrets.token_bytes(32)
        self._stored = self._read()
        given = os.environ.get(VARIABLE, "").strip()
        token = given or self._stored.token or secrets.token_hex(24)
        if not given and not self._stored.token:
            self._save(token=token)
        self.token = SecretStr(token)
        # To follow "The token is in".
        self.token_hint = f"the variable {VARIABLE}" if given else str(self._path)

    def caller(self, offered: str) -> Caller | None:
        if matches(offered, self.token):
            return MAIN
        # How long it takes to look up a digest tells nothing about a token.
        found = self._stored.read_tokens.get(digest(offered).hex())
        if not found or (found.expires and found.expires <= datetime.now(UTC)):
            return None
        name = f"token: {found.label or found.id}"
        return Caller(name, "reader", "read_token", found.expires, found.layers, found.metrics)

    def variables(self) -> dict[str, str]:
        """By their whole names, which start with PREFIX."""
        return dict(self._stored.secrets)

    def set(self, values: Mapping[str, str]) -> None:
        with self._lock:
            self._save(secrets={**self._stored.secrets, **values})

    def delete(self, name: str) -> None:
        with self._lock:
            self._save(secrets={n: v for n, v in self._stored.secrets.items() if n != name})

    def read_tokens(self) -> list[ReadToken]:
        return list(self._stored.read_tokens.values())

    def issue(
        self,
        label: str,
        request_id: str | None = None,
        layers: tuple[str, ...] | None = None,
        expires: datetime | None = None,
        *,
        metrics: bool = False,
    ) -> tuple[ReadToken, str]:
        """A repeated request gets the same token, or after a restart one that replaces it."""
        request_id = request_id or secrets.token_hex(24)
        token = hmac.digest(self._seed, digest(request_id), "sha256")[:24].hex()
        token_id, now = digest(request_id)[:6].hex(), datetime.now(UTC)
        issued = ReadToken(
            id=token_id,
            label=label,
            issued=now,
            layers=() if metrics else layers,
            metrics=metrics,
            expires=expires,
        )
        with self._lock:
            self._save(read_tokens={**self._tokens_but(issued.id), digest(token).hex(): issued})
        return issued, token

    def revoke(self, token_id: str) -> None:
        with self._lock:
            self._save(read_tokens=self._tokens_but(token_id))

    def _tokens_but(self, token_id: str) -> dict[str, ReadToken]:
        return {key: each for key, each in self._stored.read_tokens.items() if each.id != token_id}

    def _read(self) -> _SecretsFile:
        try:
            stored = _SecretsFile.model_validate_json(self._path.read_bytes())
            self._path.chmod(0o600)
        except FileNotFoundError:
            return _SecretsFile()
        except OSError as error:
            raise RunError(f"Cannot read '{self._path}': {error.strerror}.") from None
        except ValidationError:
            hint = "Restore it from a backup, or delete it and set the secrets again."
            raise RunError(f"'{self._path}' is damaged.", hint=hint) from None
        if stored.version > FORMAT_VERSION:
            raise RunError(f"'{self._path}' is from a newer Wakeline.", hint="Upgrade Wakeline.")
        return stored

    def _save(self, **changes: object) -> None:
        changed = self._stored.model_copy(update={**changes, "version": FORMAT_VERSION})
        with explained(self._path), replacing(self._path, 0o600) as file:
            file.write(changed.model_dump_json(indent=2).encode())
        self._stored = changed
