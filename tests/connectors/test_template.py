import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wakeline.connectors.template import Template, UnfitRowError
from wakeline.core.errors import ConfigError
from wakeline.core.schema import Schema

SCHEMA = Schema({"name": pl.String(), "speed": pl.Float64(), "Vessel Type": pl.Int64()})
IN_AND_OUT_OF_QUOTES = Template(
    r'{"a": "\"{{ name }}\"", "b": {{ name }}, "c": {{ name | tojson }}'
    '{% if name %}, "d": "{{ name | safe }}"{% endif %}}',
    "json",
)


@given(st.text(min_size=1) | st.sampled_from(['", "admin": "1', "\\", "{{ 1 + 1 }}", "[1]"]))
def test_text_stays_text_in_json(name):
    filled = json.loads(IN_AND_OUT_OF_QUOTES.render({"name": name}))
    assert filled == {"a": f'"{name}"', "b": name, "c": name, "d": name}


def test_null_is_null_in_json_and_nothing_in_text():
    template = Template('[{{ speed | round(1) }}, "{{ name | upper }}"]', "json")
    assert template.render({"speed": None, "name": None}) == '[null, ""]'
    assert Template("{{ name | default('someone') }}").render({"name": None}) == "someone"


def test_whole_numbers_and_awkward_names():
    template = Template('{{ speed }} {{ row["Vessel Type"] }}')
    template.check(SCHEMA)
    assert template.render({"speed": 367000001.0, "Vessel Type": 70}) == "367000001 70"


@pytest.mark.parametrize(
    ("text", "escape", "said"),
    [
        ("{{ sped }}", "none", "Did you mean 'speed'"),
        ('{{ row["Vessel type"] }}', "none", "Did you mean 'Vessel Type'"),
        ("{{ Vessel Type }}", "none", "a name with spaces"),
        ("{{ name | shout }}", "none", "shout"),
        ("{{ range }}", "none", "no field 'range'"),
        ("{{ name }} is speeding", "json", "Content-Type"),
    ],
)
def test_mistakes_are_found_before_any_row(text, escape, said):
    with pytest.raises(ConfigError, match=said):
        Template(text, escape).check(SCHEMA)


@pytest.mark.parametrize("text", ["{{ 1 / speed }}", "{{ name.__class__ }}", "{{ row.gone }}"])
def test_a_row_that_cannot_fill_the_template_is_unfit(text):
    with pytest.raises(UnfitRowError):
        Template(text).render({"speed": 0, "name": "a"})


@pytest.mark.parametrize(
    "text",
    [
        "{{ " + "(" * 500,
        "{% for a in name %}" * 25 + "{% endfor %}" * 25,
        "{{ " + "9" * 5_000 + " }}",
        "{% macro m(a, a) %}{% endmacro %}",
    ],
    ids=["brackets", "loops", "number", "argument"],
)
def test_what_python_cannot_compile_is_a_mistake(text):
    with pytest.raises(ConfigError, match="This template"):
        Template(text)


@pytest.mark.parametrize(
    ("text", "when_small"),
    [
        ("{{ '#' * n }}", "###"),
        ("{{ 2 ** n }}", "8"),
        ("{{ 'a' | center(n) }}", " a "),
        ("{{ 1234 | round(-n) }}", "1000"),
    ],
)
def test_a_row_cannot_make_a_huge_value(text, when_small):
    assert Template(text).render({"n": 3}) == when_small
    with pytest.raises(UnfitRowError, match="limit"):
        Template(text).render({"n": 10**6})
