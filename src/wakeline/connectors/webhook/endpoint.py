"""One POST, and what its answer means. No message holds any part of the address."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote

import httpx

from wakeline.connectors.library_logs import diverted
from wakeline.connectors.web import retry_after
from wakeline.core.output import NotDelivered

# These blame what was sent. Any other failure may be the token's, the address's or the server's.
REFUSALS = (400, 409, 413, 422)

_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.http2", "httpcore.proxy")
_MOST_BYTES_READ = 64 * 2**10
_LONGEST_QUOTE = 200
_SHORTEST_SECRET = 4
_HINTS = {
    **dict.fromkeys((401, 403), " Check the credentials, and that they have not expired."),
    **dict.fromkeys((404, 405, 410), " Check 'url'."),
    **dict.fromkeys((301, 302, 303, 307, 308), " Redirects are not followed: change 'url'."),
}


class Endpoint:
    def __init__(
        self, url: str, headers: httpx.Headers, seconds: float, secrets: Sequence[str] = ()
    ) -> None:
        """`secrets` are those in the bodies."""
        self._secrets = secrets
        self._url, self._headers, self._seconds = url, headers, seconds
        self._client: httpx.Client | None = None

    def post(self, body: bytes) -> str | None:
        """Returns the reason if this body is refused for good. Raises NotDelivered."""
        self._client = self._client or httpx.Client(headers=self._headers, timeout=self._seconds)
        try:
            with diverted(*_LOGGERS), self._client.stream("POST", self._url, content=body) as reply:
                text = self._beginning(reply)
        except httpx.TimeoutException:
            raise NotDelivered(f"The webhook did not answer within {self._seconds:g} s.") from None
        except (httpx.ConnectError, httpx.ProxyError) as error:
            cause = self._without_secrets(str(error))
            raise NotDelivered(f"Cannot connect to the webhook: {cause}.") from None
        except httpx.HTTPError:
            raise NotDelivered("The connection to the webhook broke off.") from None
        if reply.is_success:
            return None
        status = reply.status_code
        answer = f"The webhook answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if status in REFUSALS:
            quote = " ".join(self._without_secrets(text, reply.request).split())[:_LONGEST_QUOTE]
            return f"{answer}: {quote}" if quote else f"{answer}."
        wait = retry_after(reply.headers)
        raise NotDelivered(f"{answer}.{_HINTS.get(status, '')}", retry_after=wait)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _beginning(self, reply: httpx.Response) -> str:
        """The status stands, whatever becomes of the body. Reading it keeps the connection."""
        body, deadline = b"", time.monotonic() + self._seconds
        with suppress(httpx.HTTPError):
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > _MOST_BYTES_READ or time.monotonic() > deadline:
                    break
        return body[:_MOST_BYTES_READ].decode(errors="replace")

    def _without_secrets(self, text: str, request: httpx.Request | None = None) -> str:
        """A server may quote the request."""
        url = httpx.URL(self._url)
        parts = [url.host, url.password, *url.raw_path.decode().partition("?")[0].split("/")]
        parts += [pair.split("=", 1)[-1] for pair in url.query.decode().split("&")]
        parts += self._secrets
        for name, value in self._headers.items():
            parts += value.split() if name not in ("content-type", "user-agent") else []
        if request:
            parts += request.headers.get("Authorization", "").split()
        secrets = {form for part in parts for form in (part, unquote(part))}
        longest_first = sorted(secrets, key=len, reverse=True)
        pattern = "|".join(re.escape(s) for s in longest_first if len(s) >= _SHORTEST_SECRET)
        return re.sub(pattern, "***", text) if pattern else text
