"""Pointing at places on the live map."""

import json
import math

from playwright.sync_api import expect

# Where the page remembers its view.
_CAMERA = "sessionStorage['wakeline.camera']"


def look_at(page, lon, lat, zoom=13):
    camera = json.dumps(json.dumps({"center": {"lng": lon, "lat": lat}, "zoom": zoom}))
    if page.url == "about:blank":
        page.add_init_script(f"{_CAMERA} ??= {camera}")
    else:
        page.evaluate(f"{_CAMERA} = {camera}")
    page.goto("/")
    expect(page.get_by_role("button", name="Show everything")).to_be_visible()


def pixel_of(page, lon, lat):
    camera = json.loads(page.evaluate(_CAMERA))
    box = page.get_by_role("region", name="Live map").bounding_box()
    (x, y), (middle_x, middle_y) = _mercator(lon, lat), _mercator(*camera["center"].values())
    scale = 512 * 2 ** camera["zoom"]
    return (
        box["x"] + box["width"] / 2 + (x - middle_x) * scale,
        box["y"] + box["height"] / 2 + (y - middle_y) * scale,
    )


def click_at(page, lon, lat):
    page.mouse.click(*pixel_of(page, lon, lat))


def sketch_fence(page, name, corners):
    """Draw and name it, but do not save it."""
    lons, lats = zip(*corners, strict=True)
    span = max(max(lons) - min(lons), 2 * (max(lats) - min(lats)))
    look_at(page, sum(lons) / len(lons), sum(lats) / len(lats), math.log2(250 / span))
    page.get_by_role("button", name="Draw a fence").click()
    form = page.get_by_role("form", name="Fence")
    for count, corner in enumerate(corners, 1):
        expect(form).to_contain_text(f"{count - 1} corner")
        click_at(page, *corner)
    form.get_by_label("Name", exact=True).fill(name)


def draw_fence(page, name, corners):
    sketch_fence(page, name, corners)
    page.get_by_role("button", name="Save fence").click()
    expect(page.get_by_role("button", name=f"Edit {name}")).to_be_visible()


def _mercator(lon, lat):
    return lon / 360, -math.atanh(math.sin(math.radians(lat))) / (2 * math.pi)
