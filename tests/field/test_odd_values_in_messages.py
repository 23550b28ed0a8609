"""An odd value neither loses nor garbles an alert, and `check` needs no fields to see a bad one."""

import json

import pytest

import wakeline
from tests.server.api.conftest import site  # noqa: F401
from wakeline.analytic.checking import check

ROW = {"speed": "045", "padded": " 40.26 ", "word": "N/A", "fuel": None, "name": "Bo", "n": 3}
SHOWN = {
    "speed": "045",
    "speed * 2": "90",
    "speed + padded > 85": "true",
    "-speed // 2": "-23",
    "padded | round(1)": "40.3",
    "word * 2": "",
    "(fuel / 2) | round | default('unknown')": "unknown",
    "fuel | int": "",
    "word | float(7)": "7",
    "fuel < 10 or fuel >= 10 or word > 1": "false",
    "fuel == none and speed == 45 and speed != '45'": "true",
    "9 < speed <= 45 and speed in [45] and speed is gt(9)": "true",
    "name < 'Cy' and 'o' in name and 'o' not in fuel": "true",
    "[speed, 9, fuel] | max": "45",
    "'%s: %.1f, %d%%' | format(speed, padded, fuel)": "045: 40.3, %",
    "'%.0f' % padded": "40",
    "'{} {:.1f}{:.1f}'.format(speed, padded, fuel)": "045 40.3",
    "'0' * n + speed + '/' + n + fuel": "000045/3",
    "name + speed": "Bo045",
}


def test_a_template_converts_as_steps_do(tmp_path, site):  # noqa: F811
    body = "\n".join(f"{{{{ {each} }}}}|" for each in SHOWN)
    texts = dict.fromkeys(("speed", "padded", "word"), "text")
    hook = {"type": "webhook", "url": site.url, "headers": {"Content-Type": "text/plain"}}
    rows = {"type": "inline", "rows": [ROW], "fields": texts}
    item = {"sources": {"vans": rows}, "outputs": {"hook": {**hook, "body": body}}}
    (tmp_path / "a.yaml").write_text(json.dumps(item))
    wakeline.run(tmp_path / "a.yaml")
    ((_, _, sent),) = site.asked
    lines = (line.removesuffix("|") for line in sent.decode().splitlines())
    assert dict(zip(SHOWN, lines, strict=True)) == SHOWN


@pytest.mark.parametrize("kind", ["webhook", "notify"])
@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("{{ 9 ** (9**9) }}", "too much"),
        ("{{ id | center(999999999) }}", "too much"),
        ("{% for a in range(3) %}{% endfor %}1", "no function 'range'"),
        ("{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}", "without end"),
        ("{{ id", "cannot be read"),
    ],
)
def test_check_refuses_a_template_before_its_feed_has_fields(tmp_path, site, kind, body, told):  # noqa: F811
    to = {"url": site.url} if kind == "webhook" else {"to": site.url.replace("http", "json")}
    outputs = {"hook": {"type": kind, "body": body, **to}}
    item = {"feeds": {"vans": {"type": "http"}}, "outputs": outputs}
    (tmp_path / "a.yaml").write_text(json.dumps(item))
    with pytest.raises(wakeline.ConfigError, match=told):
        list(check(tmp_path / "a.yaml"))
