"""Where an object store is, and who may use it."""

import os
import re
from typing import Any, Self

from pydantic import SecretStr

from wakeline.core.component import Options
from wakeline.core.errors import ConfigError


class StorageOptions(Options):
    """How to reach Amazon S3 or Azure Blob. With no credentials, requests are unsigned."""

    endpoint: str | None = None
    """The server, if it is not Amazon's or Microsoft's own. By default `AWS_ENDPOINT_URL_S3`,
    `AWS_ENDPOINT_URL` or `AZURE_STORAGE_ENDPOINT`."""
    region: str | None = None
    """The S3 region. By default `AWS_REGION` or `AWS_DEFAULT_REGION`, else `us-east-1`."""
    access_key_id: SecretStr | None = None
    """The id of an S3 key. By default `AWS_ACCESS_KEY_ID`."""
    secret_access_key: SecretStr | None = None
    """The secret of an S3 key. By default `AWS_SECRET_ACCESS_KEY`."""
    session_token: SecretStr | None = None
    """The token of a temporary S3 key. By default `AWS_SESSION_TOKEN`."""
    account: str | None = None
    """The Azure storage account. By default `AZURE_STORAGE_ACCOUNT_NAME`."""
    account_key: SecretStr | None = None
    """The Azure account's key. By default `AZURE_STORAGE_ACCOUNT_KEY`."""
    sas_token: SecretStr | None = None
    """An Azure shared access signature. By default `AZURE_STORAGE_SAS_TOKEN`."""
    instance_credentials: bool = False
    """Whether, with no key, to ask the cloud for the identity of this machine or container."""

    def filled(self, scheme: str) -> Self:
        """With what this machine's variables say, for use on another."""
        if scheme == "s3":
            settings, keys = self.s3_settings(), self.s3_credentials()
        else:
            settings, keys = self.azure_settings(), self.azure_credentials()
        own = {"account_name": "account", "token": "session_token", "access_key": "account_key"}
        found = {own.get(name, name): value for name, value in (settings | keys).items()}
        known = {name: value for name, value in found.items() if name in type(self).model_fields}
        return self.model_validate(known | {"instance_credentials": self.instance_credentials})

    def s3_settings(self) -> dict[str, str]:
        endpoint = self._endpoint(
            _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        )
        region = self.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        # Both names, or a variable would win over the option.
        return _given(endpoint=endpoint, aws_endpoint_url_s3=endpoint, region=region)

    def s3_credentials(self) -> dict[str, Any]:
        """All from the options or all from the environment: a key's parts belong together."""
        parts = [*map(_text, (self.access_key_id, self.secret_access_key, self.session_token))]
        if not any(parts):
            names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
            parts = [*map(_variable, names)]
        key_id, secret, token = parts
        if any(parts) and not (key_id and secret):
            raise ConfigError("An S3 key needs both 'access_key_id' and 'secret_access_key'.")
        return _given(access_key_id=key_id, secret_access_key=secret, token=token)

    def azure_settings(self) -> dict[str, str]:
        connection = self._connection_string()
        account = (
            self.account
            or _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
            or connection.get("AccountName")
        )
        if not account:
            raise ConfigError(
                "An az:// path needs its storage account.",
                hint="Set 'storage: {account: NAME}' or AZURE_STORAGE_ACCOUNT_NAME.",
            )
        suffix = connection.get("EndpointSuffix")
        endpoint = self._endpoint(
            _variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
            or connection.get("BlobEndpoint")
            or (suffix and f"https://{account}.blob.{suffix}")
        )
        return _given(account_name=account, endpoint=endpoint)

    def azure_credentials(self) -> dict[str, Any]:
        connection = self._connection_string()
        for key, signature in (
            (_text(self.account_key), _text(self.sas_token)),
            (
                _variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
                _variable("AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
            ),
            (connection.get("AccountKey"), connection.get("SharedAccessSignature")),
        ):
            if key or signature:
                return {"access_key": key} if key else {"sas_token": signature}
        return {}

    def _connection_string(self) -> dict[str, str]:
        """The parts of Azure's connection string, unless it is for another account."""
        text = _variable("AZURE_STORAGE_CONNECTION_STRING") or ""
        parts = dict(re.findall(r"(\w+)=([^;]*)", text))
        return parts if self.account in (None, parts.get("AccountName")) else {}

    def _endpoint(self, default: str | None) -> str | None:
        endpoint = self.endpoint or default
        if endpoint and not re.fullmatch(
            r"https?://[\w.\-\[\]:]+(/[\w.\-/]*)?", endpoint, re.ASCII
        ):
            raise ConfigError("The endpoint must be an address such as 'https://host:9000'.")
        return endpoint and endpoint.rstrip("/")


def _variable(*names: str) -> str | None:
    return next((value for name in names if (value := os.environ.get(name, "").strip())), None)


def _text(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value().strip() if secret else None


def _given(**settings: str | None) -> dict[str, str]:
    return {name: value for name, value in settings.items() if value}
