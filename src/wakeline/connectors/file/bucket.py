"""An S3 bucket or an Azure container."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO

from wakeline.connectors.download import copy_within_limit
from wakeline.connectors.extras import require
from wakeline.connectors.file.storage import StorageOptions
from wakeline.core.errors import ConfigError, RunError
from wakeline.core.location import Location

SCHEMES = ("s3", "az")

_KEYS = {
    "s3": "'access_key_id' and 'secret_access_key'",
    "az": "'account_key' or 'sas_token'",
}
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(minutes=3)}
_LONGEST_TRANSFER = timedelta(hours=12)
_LARGEST_REQUEST = 2**27


class MissingObjectError(ConfigError):
    pass


def split(location: Location) -> tuple[str, str]:
    """The bucket's name, and the key or glob within it."""
    bucket, _, key = location.text.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w$.-]+", bucket, re.ASCII) or {"", ".", ".."} & set(key.split("/")):
        raise ConfigError(
            f"'{location}' does not name a bucket and a file in it.",
            hint=f"Write it as '{location.scheme}://bucket/folder/file.csv'.",
        )
    return bucket, key


class Bucket:
    def __init__(self, location: Location, options: StorageOptions, timeout: int) -> None:
        require("obstore", "cloud", f"An {location.scheme}:// path")
        from obstore.store import AzureStore, S3Store

        self._location = location
        self._name, self.key = split(location)
        store: Any
        if location.scheme == "s3":
            store, settings, credentials = S3Store, options.s3_settings(), options.s3_credentials()
        else:
            store, settings = AzureStore, options.azure_settings()
            credentials = options.azure_credentials()
        if not all(re.fullmatch(r"[!-~]+", part) for part in credentials.values()):
            raise ConfigError("A key or token has a space or a character that none can have.")
        # Signing with no key would make the driver ask the cloud's metadata address for one.
        self._is_signed = bool(credentials) or options.instance_credentials
        silence = timedelta(microseconds=timeout)
        with self._explained(self.key):
            self._store = store(
                self._name,
                config={**settings, "skip_signature": not self._is_signed},
                credential_provider=(lambda: {**credentials, "expires_at": None})
                if credentials
                else None,
                retry_config=_RETRIES,
                client_options={
                    "allow_http": settings.get("endpoint", "").startswith("http://"),
                    "connect_timeout": silence,
                    "read_timeout": silence,
                    "timeout": _LONGEST_TRANSFER,
                },
            )

    def matches(self) -> dict[str, int]:
        """The size of each key that the glob takes in, less hidden files and folders' markers."""
        folder = re.split(r"[*?\[]", self.key)[0].rpartition("/")[0]
        with self._explained(self.key):
            sizes = {e["path"]: e["size"] for page in self._store.list(folder) for e in page}
        keys = (key for key in sorted(sizes) if key == self.key or self._covers(key, folder))
        return {key: sizes[key] for key in keys if sizes[key]}

    def read(self, key: str, start: int, end: int) -> bytes:
        with self._explained(key):
            return bytes(self._store.get_range(key, start=start, end=end))

    def download(self, key: str, into: BinaryIO) -> None:
        with self._explained(key):
            reply = self._store.get(key)
            copy_within_limit(reply.stream(), into, reply.meta["size"], str(self._address(key)))

    def check_writable(self) -> None:
        if not self._is_signed:
            raise ConfigError(f"Writing '{self._location}' needs credentials.", hint=self._fix())

    def upload(self, file: Path, key: str) -> None:
        with self._explained(key):
            self._store.put(key, file)

    def create(self, file: Path, key: str) -> bool:
        """Upload a file unless its key is taken."""
        from obstore.exceptions import AlreadyExistsError

        # An upload on that condition is one request, from memory.
        if file.stat().st_size > _LARGEST_REQUEST:
            if is_free := self.size(key) is None:
                self.upload(file, key)
            return is_free
        with self._explained(key), suppress(AlreadyExistsError):
            self._store.put(key, file, mode="create")
            return True
        return False

    def size(self, key: str) -> int | None:
        """None if there is no such object."""
        with suppress(MissingObjectError), self._explained(key):
            return int(self._store.head(key)["size"])
        return None

    def digest(self, key: str) -> bytes:
        digest = hashlib.sha256()
        with self._explained(key):
            for chunk in self._store.get(key).stream():
                digest.update(chunk)
        return digest.digest()

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError), self._explained(key):
            self._store.delete(key)

    def _covers(self, key: str, folder: str) -> bool:
        is_hidden = "/." in f"/{key.removeprefix(folder)}"
        return not is_hidden and self._location.covers(self._address(key))

    def _address(self, key: str) -> Location:
        return Location(f"{self._location.text.partition('://')[0]}://{self._name}/{key}")

    def _fix(self) -> str:
        keys = _KEYS[self._location.scheme or ""]
        if self._is_signed:
            return f"Check {keys} under 'storage', and the rights that they give."
        return f"Under 'storage', set {keys}, or 'instance_credentials: true'."

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        """Errors in our own words, as the driver's may quote a signed address."""
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, FileNotFoundError, ValueError) as error:
            raise self._in_own_words(error, self._address(key)) from None

    def _in_own_words(self, error: Exception, address: Location) -> ConfigError | RunError:
        text = str(error)
        status = _first(r"status code: (\d{3})", text)
        code = _first(r"<Code>(\w+)</Code>", text)
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return ConfigError(f"There is no bucket or container '{self._name}'.")
        if status == "404" or isinstance(error, FileNotFoundError):
            return MissingObjectError(f"There is no file '{address}'.")
        if status in ("401", "403"):
            return RunError(
                f"Access to '{address}' is denied ({code or status}).", hint=self._fix()
            )
        if "redirect" in text.lower() or code == "AuthorizationHeaderMalformed":
            hint = "Set 'region' under 'storage'."
            return ConfigError(f"The bucket '{self._name}' is in another region.", hint=hint)
        if status:
            return RunError(f"The store answered {status} {code} for '{address}'.")
        if "HTTP error" in text:
            hint = "Check the network, and 'endpoint' under 'storage'."
            return RunError(f"The store of '{address}' cannot be reached, or broke off.", hint=hint)
        return ConfigError(f"The settings for '{address}' cannot be used.", hint=self._fix())


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""
