"""The `poll` feed, which asks a web server for rows again and again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

from pydantic import JsonValue

from wakeline.connectors.poll.options import PollOptions
from wakeline.connectors.polling import Ask
from wakeline.core.clock import wall_time
from wakeline.core.units import MINUTE
from wakeline.plugin import Inbox

_SAMPLED = 10 * MINUTE


class PollFeed(PollOptions):
    """Asks a web server for rows at an interval, in any format.

    A row that has its own time is dropped if the previous reply had an identical one.

    ```yaml
    vans:
      type: poll
      url: https://api.example.com/positions?since={last_poll}
      every: 30 s
      auth: {token: "${FLEET_TOKEN}"}
      paging: {by: cursor, path: meta.next}
      track: id
    ```
    """

    kind = "poll"
    display_name = "Poll an address"
    open_to_api = True

    def first_cursor(self, saved: JsonValue) -> JsonValue:
        kept: dict[str, Any] = saved if isinstance(saved, dict) else {}
        if kept.get("paging") and not (self.may_resume and kept["paging"]["origin"] == self.origin):
            saved = kept = {}
        if self.times <= kept.keys():
            return saved
        return dict.fromkeys(self.times, wall_time() if self.start == "latest" else 0) | kept

    def for_sampling(self) -> Self:
        # Nothing has happened since a moment ago.
        return self.model_copy(update={"overlap": max(self.overlap or 0, _SAMPLED)})

    @contextmanager
    def session(self, inbox: Inbox) -> Iterator[Ask]:
        from wakeline.connectors.poll.poller import Poller
        from wakeline.connectors.web import WebClient

        with (
            WebClient(self.timeout) as web,
            closing(Poller(self, web, inbox)) as poller,
        ):
            yield poller.ask
