"""The token that may do everything, and where it is kept."""

import hashlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from pydantic import SecretStr

from wakeline.core.syncing import replacing
from wakeline.plugin import RunError

VARIABLE = "WAKELINE_TOKEN"
_FILE = "token"


@contextmanager
def main_token(folder: Path | None) -> Iterator[tuple[SecretStr, str]]:
    """The token, and where the user finds it. With no folder, it lasts only while inside."""
    if given := os.environ.get(VARIABLE, "").strip():
        yield SecretStr(given), f"the variable {VARIABLE}"
        return
    with ExitStack() as cleanup:
        try:
            folder = folder or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            token = _kept(folder / _FILE)
        except OSError as error:
            message = f"Cannot keep the token in '{folder}': {error.strerror}."
            raise RunError(message, hint=f"Set {VARIABLE} instead.") from None
        yield SecretStr(token), str(folder / _FILE)


def matches(offered: str, *tokens: SecretStr | None) -> bool:
    """How long it takes says nothing of how near a guess is: digests hide even the length."""
    theirs = _digest_of(offered)
    for token in tokens:
        if token is not None and hmac.compare_digest(theirs, _digest_of(token.get_secret_value())):
            return True
    return False


def _kept(path: Path) -> str:
    if path.exists() and (token := path.read_text(errors="replace").strip()):
        path.chmod(0o600)
        return token
    token = secrets.token_hex(24)
    with replacing(path, 0o600) as file:
        file.write(f"{token}\n".encode())
    return token


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()


_digest_of = lru_cache(256)(digest)
