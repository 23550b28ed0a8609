import json

from tests.cli.test_commands import wakeline
from tests.server.api.conftest import site  # noqa: F401

LOOPS = "{% for a in note %}{% for b in note %}{% endfor %}{% endfor %}"


def written(folder, url, body):
    rows = [{"note": "x" * 50_000}, {"note": "short"}]
    hook = {"type": "webhook", "url": url, "body": body + '{"note": {{ note }}}'}
    item = {"sources": {"notes": {"type": "inline", "rows": rows}}, "outputs": {"hook": hook}}
    (folder / "a.yaml").write_text(json.dumps(item))
    return str(folder / "a.yaml")


def test_check_refuses_loops_that_no_row_could_get_through(tmp_path, site):  # noqa: F811
    result = wakeline("check", written(tmp_path, site.url, LOOPS.replace("note", "'x' * 99999")))
    assert (result.returncode, "outputs.hook.body" in result.stderr) == (2, True)


def test_a_row_that_would_loop_for_ever_is_set_aside_and_the_next_is_sent(tmp_path, site):  # noqa: F811
    result = wakeline("run", written(tmp_path, site.url, LOOPS))
    assert "over the limit" in result.stderr
    assert [body for _, _, body in site.asked] == [b'{"note": "short"}']
