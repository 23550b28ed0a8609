"""Keeping and renewing the token that a sign-in gives, without ever locking the account.

Tokens stay in memory. That a sign-in was refused is also noted in the cache folder, since feeds,
analytics and their restarts are separate processes, and a server counts all their tries together.
"""

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple, TypeVar

import orjson
from filelock import FileLock

from wakeline.core import retry
from wakeline.core.cache import cache_root
from wakeline.core.redaction import Redactor
from wakeline.plugin import RunError, WakelineError

T = TypeVar("T")

_RENEWED_AT_SHARE = 0.8
_LOCK_WAIT_S = 60


class Token(NamedTuple):
    text: str
    # Where the server does not say, it is used until it is refused.
    lasts_s: float = math.inf


class SignInRefusedError(RunError):
    """The credentials are wrong, as opposed to the server being down or busy."""


class _Refusal(NamedTuple):
    cause: str
    failures: int
    # By `time.time`.
    at: float

    def error(self) -> SignInRefusedError:
        minutes = retry.SIGN_INS.wait_s(self.failures) / 60
        hint = f"So as not to lock the account, the same credentials wait {minutes:g} min."
        return SignInRefusedError(f"{self.cause.rstrip('.')}.", hint=hint)


class TokenKeeper:
    """One account's token. Any thread may use it."""

    def __init__(self, account: str, secret: str) -> None:
        self._account, self._secret, self._lock = account, secret, Lock()
        self._text = ""
        # By `time.monotonic`.
        self._renew_at = self._expires_at = -math.inf
        self._refusal: _Refusal | None = None

    def use(
        self,
        sign_in: Callable[[], Token],
        request: Callable[[str], T],
        refuses_token: Callable[[WakelineError], bool],
    ) -> T:
        """Make a request with the token, and once more with a new one if that is refused."""
        kept = self._text
        token = self.token(sign_in)
        try:
            return request(token)
        except WakelineError as error:
            if token != kept or not refuses_token(error):
                raise
        with self._lock:
            if self._text == token:
                self._renew_at = self._expires_at = -math.inf
        return request(self.token(sign_in))

    def token(self, sign_in: Callable[[], Token]) -> str:
        """`sign_in` is called when one is due. It raises SignInRefusedError or another error."""
        with self._lock:
            if (began := time.monotonic()) < self._renew_at:
                return self._text
            try:
                self._text, lasts_s = self._sign_in(sign_in)
            except WakelineError:
                if (now := time.monotonic()) >= self._expires_at:
                    raise
                # The old one is still good.
                self._renew_at = (now + self._expires_at) / 2
            else:
                self._renew_at = began + lasts_s * _RENEWED_AT_SHARE
                self._expires_at = began + lasts_s
            return self._text

    def _sign_in(self, sign_in: Callable[[], Token]) -> Token:
        with ExitStack() as held:
            # Where the folder cannot be written, this process still holds itself back.
            with suppress(OSError, ValueError, TypeError):
                self._note.parent.mkdir(0o700, parents=True, exist_ok=True)
                held.enter_context(FileLock(self._note.with_suffix(".lock"), _LOCK_WAIT_S))
                self._refusal = None
                self._refusal = _Refusal(*orjson.loads(self._note.read_bytes()))
            last = self._refusal
            if last and 0 <= time.time() - last.at < retry.SIGN_INS.wait_s(last.failures):
                raise last.error()
            try:
                token = sign_in()
            except SignInRefusedError as error:
                cause = Redactor(self._secret).redact(f"{error.message} {error.hint}".strip())
                self._refusal = _Refusal(cause, last.failures + 1 if last else 1, time.time())
                with suppress(OSError):
                    self._note.write_bytes(orjson.dumps([*self._refusal]))
                raise self._refusal.error() from None
            self._refusal = None
            with suppress(OSError):
                self._note.unlink()
            return token

    @cached_property
    def _note(self) -> Path:
        """Named by a slow hash, as a wrong password may be close to the right one."""
        account = hashlib.sha256(self._account.encode()).digest()
        secret = hashlib.scrypt(self._secret.encode(), salt=account, n=2**14, r=8, p=1, dklen=8)
        return _folder() / f"{account.hex()[:16]}.{secret.hex()}"


@lru_cache(maxsize=256)
def keeper_of(account: str, secret: str) -> TokenKeeper:
    """The same for all connections of a process. `account` names the server and the user."""
    return TokenKeeper(account, secret)


def _folder() -> Path:
    return cache_root() / "refused-sign-ins-1"
