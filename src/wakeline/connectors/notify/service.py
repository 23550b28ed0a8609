"""Calls Apprise, which answers only yes or no, and tells from its log what went wrong."""

import logging
import re
import smtplib
from collections.abc import Sequence
from email.utils import parseaddr
from typing import TYPE_CHECKING, NamedTuple

from wakeline.connectors.library_logs import diverted, hear_everything
from wakeline.connectors.notify.recipients import Recipient, addressed_to

if TYPE_CHECKING:
    from apprise import NotifyBase

_LOGGERS = (
    *("apprise", "urllib3.connection", "urllib3.connectionpool", "urllib3.util.retry"),
    *("requests_oauthlib.oauth1_auth", "oauthlib.oauth1.rfc5849"),
)
_HTTP_STATUS = re.compile(r"error=(\d{3})\b")
_HTTP_REFUSALS = ("400", "413", "422")
_SMTP_WANTS_LOGIN = (530, 535)


class Failure(NamedTuple):
    # In words that hold no secret.
    cause: str
    # Whether the message is refused for good.
    is_final: bool = False
    # Whether it would befall any recipient of the same URL.
    is_of_server: bool = False


def service_at(url: str) -> "NotifyBase | None":
    from apprise import Apprise

    with diverted(*_LOGGERS):
        return Apprise.instantiate(url)


def send(
    first: Recipient, copied: Sequence[Recipient], subject: str, body: str
) -> dict[Recipient, Failure]:
    """One message. Returns those who did not get it."""
    from apprise import NotifyFormat

    everyone, name = [first, *copied], first.service.service_name
    hear_everything("apprise")
    with diverted(*_LOGGERS) as records, addressed_to(first, copied) as service:
        try:
            if service.notify(body=body, title=subject, body_format=NotifyFormat.TEXT):
                return {}
        # A fault in one of its many plugins must not stop the analytic.
        except Exception as error:
            return dict.fromkeys(everyone, Failure(f"{name} failed: {type(error).__name__}."))
    causes = list(dict.fromkeys(filter(None, map(_cause, records))))
    by_mailbox = {box.lower(): why for each in records for box, why in _by_mailbox(each).items()}
    failures = {}
    for each in everyone:
        own = by_mailbox.get((each.mailbox or "").lower())
        # A server that turns away some of a mail's recipients takes it for the others.
        if own or causes or not by_mailbox:
            failures[each] = _worded(each, [own] if own else causes)
    return failures


def _worded(recipient: Recipient, causes: Sequence[Failure]) -> Failure:
    is_of_server = any(each.is_of_server for each in causes)
    message = f"{recipient.service.service_name} did not take the message"
    message += f" for {recipient.mailbox}" if recipient.mailbox and not is_of_server else ""
    message += f": {'; '.join(each.cause for each in causes)}." if causes else "."
    return Failure(message, bool(causes) and all(each.is_final for each in causes), is_of_server)


def _by_mailbox(record: logging.LogRecord) -> dict[str, Failure]:
    match record.exc_info and record.exc_info[1], record.args:
        case smtplib.SMTPRecipientsRefused(recipients=refused), _:
            return {parseaddr(box)[1]: _smtp(*answer) for box, answer in refused.items()}
        case None, (mailbox, int(code), bytes(text)):
            return {parseaddr(str(mailbox))[1]: _smtp(code, text)}
    return {}


def _cause(record: logging.LogRecord) -> Failure | None:
    """Why a whole message failed."""
    match error := record.exc_info and record.exc_info[1]:
        case smtplib.SMTPRecipientsRefused(recipients=refused):
            return _smtp(*min(refused.values()))
        case smtplib.SMTPDataError(smtp_code=code, smtp_error=text):
            return _smtp(code, text)
        case smtplib.SMTPAuthenticationError():
            return Failure("the login was refused", is_of_server=True)
        case smtplib.SMTPResponseException(smtp_code=code):
            return Failure(f"the server answered {code}", is_of_server=True)
        case OSError(strerror=words):
            return Failure(words or type(error).__name__, is_of_server=True)
    if record.levelno >= logging.WARNING and (status := _HTTP_STATUS.search(record.getMessage())):
        return Failure(f"the server answered {status[1]}", is_final=status[1] in _HTTP_REFUSALS)
    return None


def _smtp(code: int, text: bytes | str) -> Failure:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    is_final = code >= 500 and code not in _SMTP_WANTS_LOGIN
    return Failure(f"{code} {' '.join(words.split())}", is_final)
