"""The `layer` output."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import PrivateAttr

from wakeline.connectors.layer.named import NamedLayer
from wakeline.connectors.layer.storing import BatchWriter, LayerAppender
from wakeline.core.errors import ConfigError, RunError, WakelineError
from wakeline.core.output import Appender, Delivery, Output, TableOutput, Writer
from wakeline.core.schema import Schema
from wakeline.core.units import PositiveDuration
from wakeline.store.layers import folders
from wakeline.store.layers.query import Keep
from wakeline.store.layers.state import Claim
from wakeline.store.layers.writing import Target, withdraw


class LayerOutput(NamedLayer, TableOutput):
    """Stores rows in a layer, which `wakeline serve` offers to maps and GIS clients.

    The layer is created if it is missing, and gains each new field. In a live run each row is
    there once, also after a crash. A batch run is one commit. Analytics may share a layer.

    ```yaml
    positions: {type: layer, name: ships, keep: latest, retain: 1 d}
    ```
    """

    kind = "layer"

    keep: Keep = "all"
    """Every row, or the latest of each track by the rows' own times. A row with no position leaves
    the track's last position in place."""
    retain: PositiveDuration | None = None
    """Removes rows whose own time is longer ago than this. By default they stay."""
    public: bool = False
    """Whether it can be read without a token. All that write the layer must say so, and it closes
    as soon as one's file does not."""

    _started: Target | None = PrivateAttr(default=None)

    def check(self, schema: Schema, *, live: bool) -> None:
        super().check(schema, live=live)
        if self.keep == "latest":
            if lacking := [key for key in ("track", "time") if not schema.has(key)]:
                message = f"'keep: latest' needs a {lacking[0]}, and these rows have none."
                raise ConfigError(message, "keep", hint=f"Set `{lacking[0]}` on their input.")
            if self.write == "replace_period":
                message = "A layer with 'keep: latest' holds no periods."
                raise ConfigError(message, "write", hint="Set 'write: append' or 'replace'.")
        if self.retain and not schema.has("time"):
            raise ConfigError("These rows have no time, so they would never expire.", "retain")

    def starting(self, analytic: Path | None, outputs: Collection[Output]) -> None:
        sharing = [it for it in outputs if isinstance(it, LayerOutput) and it.name == self.name]
        if any(each.keep != self.keep for each in sharing):
            raise ConfigError(f"Another output gives '{self.name}' a different 'keep'.", "keep")
        if len(sharing) > 1 and self.write in ("replace", "replace_period"):
            message = f"This would replace the rows that another output writes to '{self.name}'."
            raise ConfigError(message, "write", hint="Bring them together with a merge step.")
        claim = Claim.safest([each._own_target().claim for each in sharing])
        origins = frozenset(each.from_ or "" for each in sharing)
        self._started = replace(self._own_target(), claim=claim, analytic=analytic, origins=origins)
        # Rows for a damaged layer wait in their queue, and it is served to nobody.
        with suppress(RunError):
            self._started.restrict()

    def writer(self, schema: Schema) -> Writer:
        period = self._span if self.write == "replace_period" else None
        assert period or self.write != "replace_period", "the output was told no period"
        target = self._started or self._own_target()
        return BatchWriter(target, schema, replaces=self.write == "replace", period=period)

    def appender(self, schema: Schema, delivery: Delivery) -> Appender:
        return LayerAppender(self._started or self._own_target(), schema, delivery.identity)

    def _own_target(self) -> Target:
        claim = Claim(public=self.public, retain=self.retain)
        return Target(self._folder, self.keep, claim, self.summary, origin=self.from_ or "")


def keep_rows_longer(analytic: Path, outputs: Collection[Output]) -> None:
    """A longer `retain` counts before the analytic next runs, since rows expire meanwhile."""
    for output in outputs:
        if isinstance(output, LayerOutput):
            with suppress(WakelineError):
                replace(output._own_target(), analytic=analytic).keep_longer()


def give_up_other_layers(folder: Path, analytic: Path, outputs: Collection[Output]) -> None:
    """Of the layers in a folder, those that an analytic may have written before an edit."""
    written = {each.name for each in outputs if isinstance(each, LayerOutput)}
    for name in set(folders.names_in(folder)) - written:
        # A damaged layer is no reason for this analytic to fail.
        with suppress(WakelineError):
            withdraw(folder / name, analytic)
