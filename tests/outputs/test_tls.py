"""Webhooks and mail over TLS, and mail with a login, against servers on this machine."""

import logging
import ssl
from contextlib import ExitStack, closing
from functools import partial
from urllib.parse import quote

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from pydantic import ValidationError

from tests.outputs.receiver import Receiver
from tests.servers import free_port
from tests.support import eventually
from wakeline.connectors.notify import NotifyOutput, recipients
from wakeline.connectors.webhook import WebhookOutput
from wakeline.core.errors import ConfigError
from wakeline.plugin.testing.outputs import SCHEMA, OutputRun, make_rows, quick_retries  # noqa: F401

PASSWORD = "s3cret-Pass"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    authority = trustme.CA()
    authority.path = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(authority.path)
    return authority


@pytest.fixture
def cleanup(monkeypatch):
    monkeypatch.setattr("apprise.url.URLBase.throttle", lambda *_, **__: None)
    monkeypatch.setattr("socket.getfqdn", lambda *_: "localhost")
    with ExitStack() as stack:
        yield stack


def serving(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def delivered(folder, output):
    with OutputRun(folder / "state", {"out": output}) as run:
        run.send(make_rows([0]))
        return run.finish() == 0 and not run.undelivered()


def failure(folder, output):
    """Why a row waits in the queue."""
    with OutputRun(folder / "state", {"out": output}) as run:
        run.send(make_rows([0]))
        cause = eventually(lambda: run.outbox.health["out"]["last_error"])
        assert run.outbox.health["out"]["queued"] == 1
        return cause


def webhook(cleanup, context):
    receiver = Receiver(context)
    cleanup.callback(receiver.go_down)
    return receiver


@pytest.mark.parametrize("by", ["setting", "variable"])
def test_a_webhook_trusts_an_authority_of_its_own(authority, cleanup, tmp_path, monkeypatch, by):
    receiver, settings = webhook(cleanup, serving(authority)), {"tls": {"ca": authority.path}}
    if by == "variable":
        monkeypatch.setenv("SSL_CERT_FILE", str(settings.pop("tls")["ca"]))
    assert delivered(tmp_path, receiver.output(**settings))
    assert receiver.numbers() == [0]


@pytest.mark.parametrize(
    ("name", "is_trusted", "cause"),
    [("127.0.0.1", False, "not trusted"), ("other.test", True, "for another host")],
)
def test_rows_wait_for_a_good_certificate(authority, cleanup, tmp_path, name, is_trusted, cause):
    receiver = webhook(cleanup, serving(authority, name))
    output = receiver.output(**{"tls": {"ca": authority.path}} if is_trusted else {})
    said = failure(tmp_path, output)
    assert cause in said
    assert "127.0.0.1" not in said
    assert receiver.requests == []


def test_a_webhook_shows_its_own_certificate(authority, cleanup, tmp_path):
    context, own = serving(authority), tmp_path / "own.pem"
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("wakeline.test").private_key_and_cert_chain_pem.write_to_path(own)
    receiver = webhook(cleanup, context)
    assert failure(tmp_path, receiver.output(tls={"ca": authority.path}))
    assert delivered(tmp_path, receiver.output(tls={"ca": authority.path, "certificate": own}))
    assert receiver.numbers() == [0, 0]


def test_https_to_a_plain_server_is_named(cleanup, tmp_path):
    receiver = webhook(cleanup, None)
    said = failure(tmp_path, receiver.output(url=receiver.url.replace("http", "https")))
    assert "does not speak TLS" in said


def test_certificates_that_cannot_be_used_are_refused_at_once(tmp_path):
    with pytest.raises(ValidationError, match="https://"):
        WebhookOutput(url="http://a.test", tls={"ca": tmp_path})
    with pytest.raises(ConfigError, match="PEM file that exists"):
        WebhookOutput(url="https://a.test", tls={"ca": tmp_path / "no"}).check(SCHEMA, live=True)


class Mailer:
    """Takes mail from those who have signed in. With no `mode`, it has no TLS."""

    def __init__(self, context, mode, password=PASSWORD):
        self.mails, self.logins, self._password, self.port = [], [], password, free_port()
        tls = {"ssl": {"ssl_context": context}, "starttls": {"tls_context": context}}.get(mode, {})
        self._server = Controller(
            self, "127.0.0.1", self.port, authenticator=self._check, auth_require_tls=False, **tls
        )
        self._server.start()

    def output(self, mode, password=PASSWORD):
        login = f"desk:{password}@127.0.0.1:{self.port}"
        query = "from=fleet@example.com&to=ann@example.com" + (f"&mode={mode}" if mode else "")
        return NotifyOutput(to=f"mailtos://{login}?{query}")

    def close(self):
        self._server.stop()

    def _check(self, server, session, envelope, mechanism, login):
        self.logins.append(bool(server.transport.get_extra_info("ssl_object")))
        is_right = (login.login, login.password) == (b"desk", self._password.encode())
        return AuthResult(success=is_right, handled=False)

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        if not session.authenticated:
            return "530 5.7.0 Authentication required"
        self.mails.append(envelope.rcpt_tos)
        return "250 OK"


@pytest.fixture
def mailer(authority, cleanup, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))

    def start(mode, name="127.0.0.1", issuer=authority, **settings):
        return cleanup.enter_context(closing(Mailer(serving(issuer, name), mode, **settings)))

    return start


modes = pytest.mark.parametrize("mode", ["starttls", "ssl"])


@modes
def test_mail_goes_with_a_login_over_tls(mailer, tmp_path, mode):
    server = mailer(mode)
    assert delivered(tmp_path, server.output(mode))
    assert (server.mails, server.logins) == ([["ann@example.com"]], [True])


@pytest.mark.parametrize("password", ["p@ss:w/rd?#&+ x", "a:b"])
@pytest.mark.parametrize("written", [str, partial(quote, safe="")], ids=["as it is", "escaped"])
def test_a_password_may_hold_any_sign(mailer, tmp_path, password, written):
    server = mailer("starttls", password=password)
    assert delivered(tmp_path, server.output(None, written(password)))


@pytest.mark.parametrize(
    "start",
    ["mailto://a.test:25?", "mailto://u@a.test:25/?", "mailto://u:p@_?smtp=a.test&"],
)
def test_a_recipients_host_is_never_taken_for_the_server(start):
    assert recipients._service_at(f"{start}from=me@b.test&to=ann@b.test").smtp_host == "a.test"


def test_the_port_for_tls_needs_no_mode(mailer, tmp_path, monkeypatch):
    server = mailer("ssl")
    monkeypatch.setattr(recipients, "_SMTP_OVER_TLS", server.port)
    assert delivered(tmp_path, server.output(None))


def test_a_password_that_smtp_cannot_carry_is_refused_at_once():
    with pytest.raises(ConfigError, match="ASCII"):
        NotifyOutput(to="mailtos://u:schön@a.test").check(SCHEMA, live=True)


@modes
@pytest.mark.parametrize(
    ("flaw", "cause"),
    [({"issuer": trustme.CA()}, "not trusted"), ({"name": "other.test"}, "for another host")],
)
def test_no_password_goes_to_a_server_with_a_bad_certificate(mailer, tmp_path, mode, flaw, cause):
    server = mailer(mode, **flaw)
    assert cause in failure(tmp_path, server.output(mode))
    assert server.logins == []


def test_no_password_goes_to_a_server_that_offers_no_tls(mailer, tmp_path):
    server = mailer(None)
    assert "does not offer STARTTLS" in failure(tmp_path, server.output(None))
    assert server.logins == []


def test_a_wrong_mode_is_named(mailer, tmp_path):
    assert "mode=starttls" in failure(tmp_path, mailer("starttls").output("ssl"))


def test_mail_waits_for_the_right_password_and_shows_neither(mailer, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server = mailer("starttls")
    assert "login was refused" in failure(tmp_path, server.output(None, "wr0ng-Pass"))
    assert delivered(tmp_path, server.output(None))
    assert len(server.mails) == 2
    ours = [each.getMessage() for each in caplog.records if each.name != "mail.log"]
    assert not any("-Pass" in each for each in ours)
