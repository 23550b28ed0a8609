"""Signing in as a person, and what each role is offered."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser import NARROW, watched_page
from tests.console.fleet import press, setting
from tests.live_map.yard import FEED, ZONES, box, get, row, send, write_fences
from tests.servers import openid_provider
from tests.serving import eventually, write_items

PASSWORD = "correct horse"
PLACES = {
    "viewer": ["Live map", "Maps", "Layers", "Health"],
    "operator": [],
    "editor": ["Feeds", "Sources", "Analytics", "Settings"],
    "admin": ["People", "Tokens", "Audit log"],
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    write_fences(folder, "zones", {"properties": {"id": "1", "name": "Yard"}, "geometry": box(10)})
    keeper = {"outputs": {"all": {"type": "layer", "from": "vans", "name": "kept"}}}
    write_items(
        folder, feeds={"vans": FEED}, sources={"zones": ZONES}, analytics={"keeper": keeper}
    )
    return folder


def add(server, name, role):
    person = {"name": name, "password": PASSWORD, "role": role}
    server.client.post("/api/users", json=person).raise_for_status()


def sign_in(page, name, password=PASSWORD):
    setting(page, "Name").fill(name)
    setting(page, "Password").fill(password)
    press(page, "Sign in")


def go(page, place):
    page.get_by_role("navigation", name="Main").get_by_role("link", name=place).click()


def test_an_admin_manages_people_and_reads_what_was_done(page, server):
    page.goto("/people")
    press(page, "Add a person")
    setting(page, "Name").fill("Zoë O'Neil")
    page.get_by_role("radio", name="Operator").check()
    setting(page, "Password").fill(PASSWORD)
    press(page, "Add")
    expect(page.get_by_role("row", name="Zoë")).to_contain_text("Operator")
    press(page, "Edit Zoë O'Neil")
    page.get_by_role("radio", name="Editor").check()
    press(page, "Save")
    expect(page.get_by_role("row", name="Zoë")).to_contain_text("Editor")
    press(page, "Remove Zoë O'Neil")
    press(page, "Remove")
    expect(page.get_by_role("row", name="Zoë")).to_be_hidden()

    go(page, "Tokens")
    press(page, "Issue a read token")
    setting(page, "Who is it for?").fill("Planning")
    page.get_by_label("Every layer").check()
    setting(page, "It expires").select_option("Never")
    press(page, "Issue")
    token = setting(page, "Token").input_value()
    assert server.client.get("/api/layers", headers={"Authorization": f"Bearer {token}"}).is_success
    (issued,) = get(server, "tokens")
    assert (issued["layers"], issued["expires"]) == (None, None)
    press(page, "Done")
    press(page, "Issue a read token")
    setting(page, "Who is it for?").fill("Monitoring")
    page.get_by_label("Only the metrics").check()
    press(page, "Issue")
    press(page, "Done")
    expect(page.get_by_role("row", name="Monitoring")).to_contain_text("Reads /metrics")

    go(page, "Audit log")
    entries = page.get_by_role("list", name="Entries").get_by_role("listitem")
    expect(entries.first).to_contain_text("Issue token")
    setting(page, "What").fill("zoë")
    expect(entries).to_have_count(3)
    entries.nth(1).get_by_text("Change user").click()
    expect(entries.nth(1).locator("del")).to_contain_text("operator")
    expect(entries.nth(1).locator("ins")).to_contain_text("editor")
    setting(page, "To").fill("2001-01-01")
    expect(page.get_by_text("No entry fits")).to_be_visible()


def test_edits_outlast_a_session_but_only_for_their_author(browser, server):
    def end_session():
        token = page.evaluate("localStorage['wakeline.token']")
        server.client.delete("/api/session", headers={"Authorization": f"Bearer {token}"})
        expect(page.get_by_text("Your session has ended")).to_be_visible()

    add(server, "ada", "editor")
    add(server, "bob", "editor")
    allowed = ["status of 401", "status of 422"]
    with watched_page(browser, server.url, allowed=allowed, viewport=NARROW) as page:
        page.goto("/account")
        sign_in(page, "ada", "a wrong guess")
        expect(page.get_by_role("alert")).to_contain_text("The name or the password is wrong")
        sign_in(page, "ada")
        for label in ("Present password", "New password", "New password again"):
            setting(page, label).fill("battery staple")
        press(page, "Change password")
        expect(page.get_by_role("alert")).to_contain_text("not your present password")
        setting(page, "Present password").fill(PASSWORD)
        press(page, "Change password")
        expect(page.get_by_text("Your password is changed")).to_be_visible()

        press(page, "More")
        page.get_by_role("dialog").get_by_role("link", name="Analytics").click()
        page.get_by_role("link", name="New analytic").click()
        setting(page, "Summary").fill("hush")
        end_session()
        sign_in(page, "ada", "battery staple")
        expect(setting(page, "Summary")).to_have_value("hush")
        end_session()
        sign_in(page, "bob")
        expect(setting(page, "Summary")).to_have_value("")

        token = page.evaluate("localStorage['wakeline.token']")
        press(page, "More")
        press(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        asked = server.client.get("/api/session", headers={"Authorization": f"Bearer {token}"})
        assert asked.status_code == 401


def test_each_role_is_offered_only_what_it_may_do(browser, server):
    """The page fails the test if it makes any request that is refused."""

    def offers(kind, name, least):
        found = page.get_by_role(kind, name=name, exact=True)
        expect(found).to_have_count(int(rank >= list(PLACES).index(least)))

    send(server, row("a", 0, 10.005))
    eventually(lambda: get(server, "layers"))
    add(server, "cy", "viewer")
    with watched_page(browser, server.url, reduced_motion="reduce") as page:
        page.goto("/people")
        sign_in(page, "cy")
        expect(page.get_by_text("This page is not for your role")).to_be_visible()
        for rank, role in enumerate(PLACES):
            # A change of role cuts off the requests that are under way.
            page.goto("about:blank")
            server.client.patch("/api/users/cy", json={"role": role}).raise_for_status()
            page.goto("/")
            page.get_by_role("tab", name="Fences").click()
            expect(page.get_by_text("1 track")).to_be_visible()
            expect(page.get_by_role("button", name="Yard", exact=True)).to_be_visible()
            offers("button", "Draw a fence", "operator")
            offers("button", "Edit Yard", "operator")
            offers("link", "Alert on these fences", "editor")
            for least, places in PLACES.items():
                for place in places:
                    offers("link", place, least)

            go(page, "Health")
            expect(page.get_by_role("table", name="Feeds")).to_contain_text("vans")
            offers("link", "vans", "editor")
            offers("region", "Rows set aside", "operator")

            go(page, "Layers")
            page.get_by_role("link", name="kept").click()
            page.get_by_role("tab", name="ArcGIS and QGIS").click()
            offers("button", "Delete", "editor")
            offers("button", "Issue a read token", "admin")
            if rank >= 2:
                go(page, "Settings")
                expect(page.get_by_role("table", name="Data files")).to_be_visible()
                offers("button", "New secret", "admin")


def test_sign_on_comes_back_to_its_page_or_says_why_not(browser, server):
    def sign_on(login):
        page.context.clear_cookies()
        page.get_by_role("link", name="Sign in with City").click()
        page.locator("[name=login]").fill(login)
        page.locator("[name=password]").fill("any")
        press(page, "Sign-in")
        press(page, "Continue")

    client = {"client_id": "wakeline", "client_secret": "hush"}
    back = {"redirect_uris": [f"{server.url}/api/sign-on/callback"]}
    people = {"ann": {"preferred_username": "Ann", "groups": ["dispatch"]}, "eve": {}}
    with (
        openid_provider(client | back, people) as issuer,
        watched_page(browser, server.url, allowed=[issuer, "fonts."]) as page,
    ):
        # The provider's own page asks for one.
        page.route("https://fonts.*/**", lambda route: route.abort())
        settings = client | {"issuer": issuer, "label": "City", "roles": {"dispatch": "operator"}}
        (server.folder / "workspace.yaml").write_text(json.dumps({"sign_on": settings}))
        page.goto("/account")
        sign_on("eve")
        expect(page.get_by_text("none of your groups has a role")).to_be_visible()
        sign_on("ann")
        expect(page.get_by_role("region", name="Ann")).to_contain_text("Operator")
        assert page.url == f"{server.url}/account"
