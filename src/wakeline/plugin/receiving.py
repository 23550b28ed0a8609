"""What a feed that receives rows from outside is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal, Self

import orjson
from pydantic import ByteSize, Field, JsonValue

from wakeline.core.errors import RunError
from wakeline.core.options import OneOrMore
from wakeline.core.units import quantity
from wakeline.plugin.inputs import Feed


class Message(bytes):
    """A message's body, with text that came beside it, as in a topic or a key.

    It goes wherever the bytes would. Each of its rows gets those `fields` that the feed names in
    `attached_fields`, in place of its own values. None leaves a row's own value.
    """

    fields: Mapping[str, str | None]

    def __new__(cls, body: bytes, fields: Mapping[str, str | None]) -> Self:
        message = bytes.__new__(cls, body)
        message.fields = fields
        return message


@dataclass(frozen=True)
class Receipt:
    accepted: int
    rejected: int


# Is given a message's receipt, or what kept it from the log.
Answer = Callable[[Receipt | BaseException], None]


class OverloadedError(RunError):
    """The feed's log is full, and nothing was taken."""


class Inbox(ABC):
    """A feed's way into its log. Any thread may use it."""

    # Stands for this feed of this analytic's state, through every restart: for a client id.
    identity: str
    # Nothing may be acknowledged, and nothing that a real run relies on may be disturbed.
    is_dry_run: bool
    # Set when the feed must let go of its connection and return.
    stop: Event

    @property
    @abstractmethod
    def cursor(self) -> JsonValue:
        """The last cursor that a `put` saved; None for a new analytic."""

    @property
    def drops_repeats(self) -> bool:
        """Whether a `reply` may repeat the one before: not once rows have shown to have no time."""
        return False

    @abstractmethod
    def put(
        self,
        messages: Sequence[bytes],
        *,
        cursor: JsonValue = None,
        key: str | None = None,
        reply: Literal["rows", "snapshot", "part"] | None = None,
        wait: bool = True,
        refusals: Sequence[tuple[bytes, str]] = (),
        ended: Sequence[str] = (),
    ) -> Receipt:
        """Decode messages, and return once their rows and `cursor` are on disk together.

        What cannot be decoded is kept as rejected. A `key` that was seen before adds nothing.
        With `reply`, the messages are the pages of one complete poll: a row with its own time
        that the previous reply also had is dropped, and in a `snapshot` an id that is left out
        has ended. A `part` may lack rows, and says nothing of those. While the log or the disk is
        full it waits, and raises OverloadedError if stopped; without `wait` it raises
        OverloadedError or DiskFullError at once.

        The same commit takes `refusals`, which are messages that the feed itself cannot read, each
        with the reason, and `ended`, the ids that the sender has deleted after these messages.
        """

    def put_deliveries(
        self, messages: Sequence[bytes], deliveries: Mapping[int, str], cursor: JsonValue
    ) -> None:
        """As `put`, with a digest by packet id of each message that a broker may send again."""
        self.put(messages, cursor=cursor)

    def deliveries(self) -> dict[int, str]:
        """The latest of those that are on disk."""
        return {}

    @abstractmethod
    def offer(self, message: bytes, key: str | None, answer: Answer) -> None:
        """As `put` without `wait`, from within an event loop. A later turn of that answers."""

    @abstractmethod
    def reject(self, record: bytes, reason: str) -> None:
        """Keep the start of a message that the feed itself refuses, such as an oversized one."""

    def lost(self, cause: str) -> None:  # noqa: B027
        """The feed's source has let go of messages that it had not delivered."""

    @abstractmethod
    def connected(self) -> None:
        """Rows can arrive from now on."""


class ReceivingFeed(Feed, ABC):
    start: Literal["latest", "earliest"] = "latest"
    """Where a new analytic starts: at the feed's end, or at the first row that is still kept."""
    max_backlog: ByteSize = Field(default=quantity("1 GB"), gt=0)
    """How much may wait in the feed's log for the analytic. Beyond it, senders are held back."""
    ignore: dict[str, OneOrMore[str]] = Field(default={})
    """Passes over a JSON message that has one of these members with this value, as in
    `{_type: lwt}`, or with any value for `*`. An empty object is then passed over too."""
    has_fix: str | None = None
    """A field that is false or 0 where a row's `x` and `y` are no real fix. Such a row flows on
    with no position."""

    def ignores(self, message: bytes) -> bool:
        try:
            # It takes no subclass of bytes.
            members = orjson.loads(memoryview(message)) if self.ignore else None
        except ValueError:
            return False
        if not isinstance(members, dict):
            return False
        found = ((members[name], values) for name, values in self.ignore.items() if name in members)
        return not members or any("*" in values or value in values for value, values in found)

    @property
    def attached_fields(self) -> Sequence[str]:
        """The text fields that its rows get from their `Message`."""
        return ()

    @abstractmethod
    def receive(self, inbox: Inbox) -> None:
        """Connect, and put what arrives into the inbox until `inbox.stop` is set.

        Raises RunError when the connection fails or is lost. It is then called again, after a
        pause that grows. A ConfigError stops the analytic. A RunError after the stop is ignored.
        """

    def is_overdue(self) -> bool:
        """Whether its server seems to hang, which may show long before it gives up on it."""
        return False
