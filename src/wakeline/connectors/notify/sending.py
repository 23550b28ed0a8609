"""Sends one message through Apprise, and reads from its log why that failed."""

import logging
import re
import smtplib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from email.utils import parseaddr
from typing import TYPE_CHECKING, Any, NamedTuple

from wakeline.connectors.notify.digest import QueuedDigest
from wakeline.connectors.notify.recipients import LOGGERS, Recipient, addressed_to
from wakeline.connectors.tls import tls_failure
from wakeline.core.redaction import diverted, hear_everything

if TYPE_CHECKING:
    from apprise import NotifyBase

_HTTP_STATUS = re.compile(r"error=(\d{3})\b")
_HTTP_REFUSALS = ("400", "413", "422")
_SMTP_WANTS_LOGIN = (530, 535)
_SMTP_TOO_LARGE, _HTTP_TOO_LARGE = 552, "413"


class SendFailure(NamedTuple):
    # In words that hold no secret.
    cause: str
    # Whether the message is refused for good.
    is_final: bool = False
    # Whether it would befall any recipient of the same URL.
    is_of_server: bool = False
    # Whether a smaller message might get through.
    is_too_large: bool = False


class Message(NamedTuple):
    subject: str
    body: str
    # The first line, if it needs one.
    notice: str
    digest: QueuedDigest | None = None

    def for_service(self, service: "NotifyBase") -> AbstractContextManager[dict[str, Any]]:
        from apprise import NotifyFormat

        title, lines = self.subject, [self.notice, self.body]
        # A service with no titles, such as SMS, would put the subject above the notice.
        if self.notice and service.title_maxlen <= 0:
            title, lines = "", [self.notice, self.subject, self.body]
        body = "\n".join(filter(None, lines))
        if self.digest:
            return self.digest.for_service(service, title, body)
        return nullcontext({"title": title, "body": body, "body_format": NotifyFormat.TEXT})


def send_message(
    first: Recipient, copied: Sequence[Recipient], message: Message
) -> dict[Recipient, SendFailure]:
    """One message. Returns those who did not get it."""
    everyone, name = [first, *copied], first.service.service_name
    hear_everything("apprise")
    with diverted(*LOGGERS) as records, addressed_to(first, copied) as service:
        try:
            with message.for_service(service) as arguments:
                if service.notify(**arguments):
                    return {}
        # A fault in one of its many plugins must not stop the analytic.
        except Exception as error:
            return dict.fromkeys(everyone, SendFailure(f"{name} failed: {type(error).__name__}."))
    causes = list(dict.fromkeys(filter(None, map(_cause, records))))
    if message.digest and message.digest.files and any(each.is_too_large for each in causes):
        lighter = message.digest.without_files("as the server refused so large a message")
        return send_message(first, copied, message._replace(digest=lighter))
    by_mailbox = {box.lower(): why for each in records for box, why in _by_mailbox(each).items()}
    failures = {}
    for each in everyone:
        own = by_mailbox.get((each.mailbox or "").lower())
        # A server that turns away some of a mail's recipients takes it for the others.
        if own or causes or not by_mailbox:
            failures[each] = _worded(each, [own] if own else causes)
    return failures


def _worded(recipient: Recipient, causes: Sequence[SendFailure]) -> SendFailure:
    is_of_server = any(each.is_of_server for each in causes)
    name = str(recipient.service.service_name)
    name = "The webhook" if name in ("JSON", "XML", "Form") else name
    message = f"{name} did not take the message"
    message += f" for {recipient.mailbox}" if recipient.mailbox and not is_of_server else ""
    message += f": {'; '.join(each.cause for each in causes)}." if causes else "."
    return SendFailure(
        message, bool(causes) and all(each.is_final for each in causes), is_of_server
    )


def _by_mailbox(record: logging.LogRecord) -> dict[str, SendFailure]:
    match record.exc_info and record.exc_info[1], record.args:
        case smtplib.SMTPRecipientsRefused(recipients=refused), _:
            return {parseaddr(box)[1]: _smtp(*answer) for box, answer in refused.items()}
        case None, (mailbox, int(code), bytes(text)):
            return {parseaddr(str(mailbox))[1]: _smtp(code, text)}
    return {}


def _cause(record: logging.LogRecord) -> SendFailure | None:
    """Why a whole message failed."""
    match error := record.exc_info and record.exc_info[1]:
        case smtplib.SMTPRecipientsRefused(recipients=refused):
            return _smtp(*min(refused.values()))
        case smtplib.SMTPResponseException(smtp_code=code, smtp_error=text) if (
            code == _SMTP_TOO_LARGE
        ):
            return _smtp(code, text)._replace(is_too_large=True)
        case smtplib.SMTPDataError(smtp_code=code, smtp_error=text):
            return _smtp(code, text)
        case smtplib.SMTPAuthenticationError():
            return SendFailure("the login was refused", is_of_server=True)
        case smtplib.SMTPResponseException(smtp_code=code):
            return SendFailure(f"the server answered {code}", is_of_server=True)
        case smtplib.SMTPNotSupportedError():
            lacking = "STARTTLS" if "STARTTLS" in str(error) else "a login; try mailtos://"
            return SendFailure(f"the server does not offer {lacking}", is_of_server=True)
        case OSError(strerror=words):
            to_trust = "name its authority's PEM file in the variable SSL_CERT_FILE"
            cause = tls_failure(error, to_trust=to_trust, if_plain="try mode=starttls")
            return SendFailure(cause or words or type(error).__name__, is_of_server=True)
    if record.levelno >= logging.WARNING and (status := _HTTP_STATUS.search(record.getMessage())):
        return SendFailure(
            f"the server answered {status[1]}",
            is_final=status[1] in _HTTP_REFUSALS,
            is_too_large=status[1] == _HTTP_TOO_LARGE,
        )
    return None


def _smtp(code: int, text: bytes | str) -> SendFailure:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    is_final = code >= 500 and code not in _SMTP_WANTS_LOGIN
    return SendFailure(f"{code} {' '.join(words.split())}", is_final)
