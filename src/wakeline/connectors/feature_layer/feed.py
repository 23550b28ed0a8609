"""The `feature_layer` feed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import orjson
from pydantic import JsonValue, SecretStr, model_validator

from wakeline.connectors.feature_layer.address import Address
from wakeline.connectors.poll.polled import Answer, Ask, PolledFeed
from wakeline.connectors.web_options import WebAddress
from wakeline.core.clock import wall_time
from wakeline.core.receiving import Inbox
from wakeline.core.units import Duration, quantity
from wakeline.formats.decoders import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from wakeline.connectors.web import Web


class FeatureLayerFeed(PolledFeed):
    """Polls an ArcGIS layer or table, for all its features or only for new ones.

    ```yaml
    ploughs:
      type: feature_layer
      url: https://example.com/arcgis/rest/services/Ploughs/FeatureServer/0
      every: 15 s
      new_rows_by: last_edited_date
      track: unit
    ```
    """

    kind = "feature_layer"

    url: WebAddress
    """The layer's address, which ends in its number: `https://.../FeatureServer/0`."""
    where: str | None = None
    """A condition in the server's SQL, such as `STATUS = 'open'`. By default every feature."""
    token: SecretStr | None = None
    """An access token or API key, for a layer that is not public."""
    new_rows_by: str | None = None
    """A date or integer field that rises with each edit. Only features that are new by it are
    asked for. By default each poll reads all."""
    overlap: Duration = quantity("1 min")
    """How far before the latest date in `new_rows_by` a feature may still turn up."""
    format: Literal["esrijson"] = "esrijson"
    """Always Esri JSON."""

    @model_validator(mode="after")
    def _is_all_or_new(self) -> Self:
        if self.snapshot and self.new_rows_by:
            raise ValueError("With 'new_rows_by', a reply is no 'snapshot' of all rows.")
        return self

    def _starting_from(self, saved: JsonValue) -> JsonValue:
        if self.new_rows_by is None:
            return saved
        # A position in one field of one layer means nothing in another.
        subject = f"{self.url} {self.new_rows_by}".encode()
        of = hashlib.sha256(subject).hexdigest()[:16]
        if isinstance(saved, dict) and saved.get("of") == of:
            return saved
        return {"of": of, "started": wall_time() if self.start == "latest" else None}

    @contextmanager
    def _session(self, inbox: Inbox) -> Iterator[Ask]:
        from wakeline.connectors.feature_layer.layer import client_for

        address = Address.of(self.url, self.token, self.where)
        with client_for(address, self.timeout) as web:
            yield partial(self._ask, web, address)

    def _ask(self, web: "Web", address: Address, cursor: JsonValue) -> Answer:
        from wakeline.connectors.feature_layer.layer import Layer
        from wakeline.connectors.feature_layer.new_rows import NewRows
        from wakeline.connectors.feature_layer.paging import feature_set

        layer = Layer(web, address)
        if self.new_rows_by is None:
            messages = _messages(feature_set(layer, address.where))
            return Answer(messages, None, "snapshot" if self.snapshot else "rows")
        assert isinstance(cursor, dict)
        new, moved = NewRows(layer, address.where, self.new_rows_by, self.overlap).after(cursor)
        return Answer(_messages(new) if new["features"] else (), None if moved == cursor else moved)


def _messages(feature_set: dict[str, Any]) -> list[bytes]:
    """As few as the limit on a message allows."""
    text, features = orjson.dumps(feature_set), feature_set["features"]
    half = len(features) // 2
    if len(text) <= MAX_MESSAGE_BYTES or not half:
        return [text]
    halves = (features[:half], features[half:])
    return [each for part in halves for each in _messages({**feature_set, "features": part})]
