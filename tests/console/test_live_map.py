from datetime import timedelta

import pytest
import shapely
from playwright.sync_api import expect

from tests.console.fleet import lose_next_reply, press
from tests.console.on_map import click_at, draw_fence, look_at, pixel_of, sketch_fence
from tests.live_map.yard import (
    ALERTS,
    FEED,
    START,
    ZONES,
    box,
    get,
    row,
    send,
    wait_until_running,
    write_fences,
)
from tests.serving import eventually, served, write_items

HTML = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    write_fences(folder, "zones")
    write_items(
        folder, feeds={"vans": FEED}, sources={"zones": ZONES}, analytics={"alerts": ALERTS}
    )
    return folder


def corners_of(geometry):
    return geometry["coordinates"][0][:-1]


def saved(server, name):
    (fence,) = (each for each in get(server, "fences/zones")["shapes"] if each["name"] == name)
    return fence


def test_from_a_drawn_fence_to_an_alert_a_visit_and_its_playback(page, server):
    wait_until_running(server)
    draw_fence(page, f"Yard {HTML}", corners_of(box(10)))
    drawn = shapely.geometry.shape(saved(server, f"Yard {HTML}")["geometry"])
    assert drawn.hausdorff_distance(shapely.geometry.shape(box(10))) < 1e-4

    send(server, row(HTML, 0, 9.995))
    send(server, row(HTML, 60, 10.005, v=80, job=HTML))
    page.get_by_role("tab", name="Events").click()
    events = page.get_by_role("list", name="Events")
    expect(events).to_contain_text(f"entered Yard {HTML}")
    expect(events).to_contain_text(f"{HTML} · Speeding started")
    page.get_by_role("tab", name="Incidents (1)").click()
    incidents = page.get_by_role("list", name="Open incidents")
    expect(incidents).to_contain_text(f"{HTML} · Speeding")
    expect(incidents).to_contain_text("v > 50 with v = 80")
    expect(incidents).to_contain_text(f"{START + timedelta(minutes=1):%H:%M:%S}")

    expect(page.get_by_text("1 track", exact=True)).to_be_visible()
    track = page.get_by_role("region", name="Track")

    def has_opened():
        click_at(page, 10.005, 50.005)
        return track.is_visible()

    # Its event may be listed before its arrow has moved.
    eventually(has_opened, "the track's panel", longest_pause=1)
    expect(track.get_by_role("definition").last).to_have_text(HTML)
    track.get_by_role("tab", name="Visits").click()
    expect(track.get_by_role("list", name="Visits")).to_contain_text("still inside")
    assert page.locator("img[src=x]").count() == 0

    track.get_by_role("tab", name="History").click()
    expect(track).to_contain_text("9.99500, 50.00500")
    slider = track.get_by_role("slider", name="Time")
    slider.fill(str(int(slider.get_attribute("min")) + 15_000))
    expect(track).to_contain_text("9.99750, 50.00500")
    track.get_by_label("Speed").select_option("600")
    track.get_by_role("button", name="Play").click()
    expect(track).to_contain_text("10.00500, 50.00500")
    send(server, row(HTML, 70, 10.006))
    expect(track).to_contain_text("3 positions")

    page.go_back()
    page.get_by_label("Find a track").fill("nobody")
    click_at(page, 10.002, 50.002)
    expect(page.get_by_role("button", name=f"Edit Yard {HTML}")).to_be_visible()
    card = page.get_by_role("region", name="The fence's fields")
    expect(card.get_by_role("definition").last).to_have_text(f"Yard {HTML}")

    send(server, *(row(f"fast {n}", 0, 30, v=99) for n in range(110)))
    page.get_by_role("tab", name="Events").click()
    press(page, "Show older events")
    expect(events.get_by_role("listitem")).to_have_count(113)
    page.get_by_label("Filter the events").fill("yard")
    expect(events.get_by_role("listitem")).to_have_count(1)


def test_the_wait_for_an_analytic_is_explained(page, server):
    status = get(server, "status")
    for item in status["items"]:
        item["state"] = "starting"
    page.route("**/api/status", lambda route: route.fulfill(json=status))
    page.goto("/")
    expect(page.get_by_text("Starting alerts.")).to_be_visible()


def test_an_edit_outlasts_a_reload_and_someone_elses_change(page, server, allowed):
    allowed.append("409")
    server.client.post("/api/fences/zones", json={"name": "Quay", "geometry": box(11)})
    look_at(page, 11.005, 50.005)
    page.get_by_role("tab", name="Fences").click()
    page.get_by_role("button", name="Edit Quay").click()
    page.get_by_label("Name", exact=True).fill("Long quay")
    look_at(page, 11.005, 50.005)
    expect(page.get_by_label("Name", exact=True)).to_have_value("Long quay")
    page.mouse.move(*pixel_of(page, 11.01, 50.005))
    page.mouse.down()
    page.mouse.move(*pixel_of(page, 11.02, 50.005), steps=2)
    page.mouse.up()
    expect(page.get_by_role("form", name="Fence")).to_contain_text("5 corners")

    theirs = saved(server, "Quay")
    address = f"/api/fences/zones/{theirs['id']}"
    server.client.patch(address, json={"version": theirs["version"], "name": "Theirs"})
    page.get_by_role("button", name="Save fence").click()
    page.get_by_role("button", name="Save mine over theirs").click()
    page.get_by_role("button", name="Edit Long quay").click()
    mine = saved(server, "Long quay")
    assert mine["id"] == theirs["id"]
    assert corners_of(mine["geometry"])[2] == pytest.approx([11.02, 50.005], abs=2e-4)

    for width, height in ((740, 360), (320, 568)):
        page.set_viewport_size({"width": width, "height": height})
        expect(page.get_by_role("button", name="More")).to_be_in_viewport(ratio=1)
        drawn, side = (page.locator(each).bounding_box() for each in (".map", ".side"))
        assert drawn["x"] + drawn["width"] <= side["x"] or drawn["height"] <= side["y"]
    page.get_by_role("button", name="Delete", exact=True).click()
    page.get_by_role("button", name="Delete fence").click()
    expect(page.get_by_text("Deleted Long quay.")).to_be_visible()
    assert mine not in get(server, "fences/zones")["shapes"]


def test_a_fence_is_shaped_by_touch_and_saved_once_though_a_reply_is_lost(page, server, allowed):
    def touch(*places):
        for at, place in enumerate(places):
            point = dict(zip("xy", pixel_of(page, *place), strict=True))
            kind = "touchMove" if at else "touchStart"
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    allowed.append("net::ERR_")
    screen = page.context.new_cdp_session(page)
    screen.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    look_at(page, 14.005, 50.005)
    press(page, "Draw a fence")
    form, corners = page.get_by_role("form", name="Fence"), corners_of(box(14))
    for count, corner in enumerate(corners, 1):
        touch(corner)
        expect(form).to_contain_text(f"{count} corner")
    touch(corners[3])
    press(page, "Remove corner")
    touch(corners[2], (14.012, 50.01), (14.015, 50.01))
    touch(corners[0])
    expect(page.get_by_role("button", name="Remove corner")).to_be_visible()
    touch((13.99, 50.0), (13.985, 50.0), (13.98, 50.0))

    form.get_by_label("Name", exact=True).fill("Thumb")
    lose_next_reply(page, "**/api/fences/zones")
    press(page, "Save fence")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    form.get_by_label("Name", exact=True).fill("Finger")
    held = []
    page.route("**/api/fences/zones/*", lambda route: held.append(route))
    press(page, "Save fence")
    expect(form.get_by_role("button", name="Cancel")).to_be_disabled()
    eventually(lambda: page.title() and held)[0].continue_()
    expect(page.get_by_role("button", name="Edit Finger")).to_be_visible()
    assert "Thumb" not in str(get(server, "fences/zones"))
    expected = [pytest.approx(each, abs=2e-4) for each in (*corners[:2], [14.015, 50.01])]
    assert corners_of(saved(server, "Finger")["geometry"]) == expected

    send(server, row("tapped", 0, 14.002, 50.008))
    look_at(page, 14.005, 50.005)
    for place, region in (((14.009, 50.002), "The fence's fields"), ((14.003, 50.008), "Track")):
        opened = page.get_by_role("region", name=region, exact=True)
        # It may have yet to be drawn.
        eventually(lambda: opened.is_visible() or touch(place))  # noqa: B023


def test_a_fence_is_drawn_by_keyboard_into_a_new_set(page, server):
    look_at(page, 12, 50)
    page.get_by_role("button", name="Draw a fence").press("Enter")
    for count, key in enumerate(["ArrowRight", "ArrowUp", "ArrowLeft"], 1):
        page.keyboard.press("Enter")
        expect(page.get_by_role("form", name="Fence")).to_contain_text(f"{count} corner")
        page.keyboard.press(key)
    page.get_by_label("Fence set").select_option(label="A new set…")
    page.get_by_label("Name", exact=True).fill("Corner")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Alert on these fences")).to_be_visible()
    (fence,) = get(server, "fences/fences")["shapes"]
    assert corners_of(fence["geometry"])[0] == [12, 50]


def test_the_page_and_an_unsaved_fence_outlast_a_restart_of_the_server(page, server, allowed):
    allowed.append("net::ERR_")
    sketch_fence(page, "Patient", corners_of(box(13)))
    server.stop()
    expect(page.get_by_text("The connection to the server is lost")).to_be_visible()
    page.get_by_role("button", name="Save fence").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    with served(server.folder, port=server.port) as again:
        expect(page.get_by_text("The connection to the server is lost")).to_be_hidden()
        page.get_by_role("button", name="Save fence").click()
        expect(page.get_by_role("button", name="Edit Patient")).to_be_visible()
        send(again, row("afterwards", 0, 13.005))
        page.get_by_label("Find a track").fill("AFTER")
        page.get_by_role("button", name="afterwards").click()
        expect(page.get_by_role("region", name="Track")).to_contain_text("13.005")
        page.close()
