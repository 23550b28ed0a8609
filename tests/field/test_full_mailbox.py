from tests.outputs.test_notify import peer  # noqa: F401
from tests.serving import eventually, served, write_items


def test_a_full_mailbox_holds_up_nobody_and_gets_its_own_mail_in_order(peer, tmp_path):  # noqa: F811
    def order(server, *sent):
        rows = [{"n": n, "email": f"{name}@example.com"} for n, name in sent]
        assert server.client.post("/ingest/orders", json=rows).status_code == 200

    def got(name):
        mails = zip(peer.recipients(), peer.received(), strict=True)
        return [mail["n"] for to, mail in mails if to == [f"{name}@example.com"]]

    mail = {"type": "notify", "to": peer.url + "&to={{ email }}", "body": '{"n": {{ n }}}'}
    orders = {"type": "http", "fields": {"n": "int", "email": "text"}}
    folder = tmp_path / "shop"
    write_items(
        folder, analytics={"tell": {"feeds": {"orders": orders}, "outputs": {"mail": mail}}}
    )
    peer.answers["full@example.com"] = "452 4.2.2 Mailbox full"
    with served(folder) as server:
        eventually(
            lambda: server.client.get("/api/analytics/tell").json()["status"]["state"] == "running"
        )
        order(server, (1, "full"), (2, "ann"), (3, "full"), (4, "bo"))
        eventually(lambda: got("bo"), "the others' mail")
    with served(folder) as server:
        waiting = server.client.get("/api/analytics/tell/set-aside").text
        assert waiting.count("full@example.com: 452") == 2
        eventually(
            lambda: server.client.get("/api/analytics/tell").json()["status"]["state"] == "running"
        )
        order(server, (5, "full"), (6, "ann"))
        eventually(lambda: got("ann") == [2, 6], "the others' mail")
        peer.answers.clear()
        eventually(lambda: len(got("full")) == 3, "the mail that waited")
    assert (got("full"), got("ann"), got("bo")) == ([1, 3, 5], [2, 6], [4])
