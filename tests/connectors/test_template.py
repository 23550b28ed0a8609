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


BIG = "{% set s = 'ab ' * 30000 %}"
ENDLESS = {
    "loops": BIG + "{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
    "loop tests": BIG + "{% for a in s if s == 'a' %}{% endfor %}",
    "text in a loop": BIG + "{% for a in s %}" + "x" * 50_000 + "{% endfor %}",
    "macros": "{% macro m(n) %}{{ m(n-1) ~ m(n-1) if n }}{% endmacro %}{{ m(60) }}",
    "recursive": "{% for a in 'ab' recursive %}{{ loop('ab') if loop.depth < 60 }}{% endfor %}",
    "doubled text": BIG + "{% set s = s ~ s %}" * 40,
    "doubled list": "{% set s = [1] %}" + "{% set s = [s, s] %}" * 60 + "{{ s }}",
    "squares": "{% set n = 99 %}" + "{% set n = n * n %}" * 60,
    "list of one text": BIG + "{{ [s] * 100000 }}",
    "replace": BIG + "{{ s | replace('a', s) }}",
    "replace by name": BIG + "{{ s | replace(new=s ~ 'x', old='') }}",
    "replace method": BIG + "{{ s.replace('', s) }}",
    "join": BIG + "{{ s | join(s) }}",
    "join method": BIG + "{{ s.join(s) }}",
    "map": BIG + "{{ s | map('center', 100000) | join }}",
    "select": BIG + "{{ s | select('in', s) | join }}",
    "path": BIG + "{{ s | map(attribute='0.' * 40000 ~ '0') | join }}",
    "percent": "{{ '%9999999999d' % 1 }}",
    "percent argument": "{{ '%*d' | format(9999999999, 1) }}",
    "percent name": "{{ '%(a)9999999999d' % {'a': 1} }}",
    "braces": "{{ '{::>9999999999}'.format(1) }}",
    "braces argument": "{{ '{:{}}'.format(1, '9999999999') }}",
    "braces repeated": BIG + "{{ ('{0}' * 30000).format(s) }}",
    "pad": "{{ 'a'.ljust(9999999999) }}",
    "tabs": "{{ ('\t' * 90000).expandtabs(90000) }}",
    "translate": BIG + "{{ s.translate({97: s}) }}",
    "indent": "{{ ('a\n' * 40000) | indent(90000) }}",
    "wrap": BIG + "{{ s | wordwrap(1, wrapstring=s) }}",
    "batch": BIG + "{{ [1] | batch(100000, s) | join }}",
    "constants": "{{ 'a' | center(99999) | replace(' ', 'a' | center(99999)) }}",
    "length": "{{ name }}" * 100_000,
}


@pytest.mark.parametrize("text", ENDLESS.values(), ids=ENDLESS)
def test_endless_work_is_a_mistake(text):
    with pytest.raises(ConfigError, match="limit"):
        Template(text).check(SCHEMA)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{% for a in name if a != 'b' %}{{ loop.index }}{{ a }}{% endfor %}", "1a2c"),
        (
            "{% macro m(a) %}<{{ a }}{{ caller() }}>{% endmacro %}{% call m(1) %}2{% endcall %}",
            "<12>",
        ),
        ("{{ '%.1f at 12:30, call 5551234567' % speed }}", "2.5 at 12:30, call 5551234567"),
        ("{{ '{:>5} {}'.format(name, 367000001) }}", "  abc 367000001"),
        ("{{ name[1:].upper() }} {{ '-'.join(name) }} {{ name | reverse }}", "BC a-b-c cba"),
        ("{{ name | map('upper') | join(', ') }} {{ gone is defined }}", "A, B, C false"),
        ("{% filter upper %}{{ row.name }}{% endfilter %}{{ row.gone | default(1) }}", "ABC1"),
    ],
)
def test_ordinary_work_is_done(text, filled):
    assert Template(text).render({"name": "abc", "speed": 2.5}) == filled


def test_a_large_row_has_room_to_match():
    row = {"shape": "1 2," * 10**6, **dict.fromkeys(map(str, range(5_000)), 1.5)}
    assert len(Template("{{ shape | upper }}").render(row)) == 4 * 10**6
    every = Template("{% for name, value in row | items %}{{ name }}: {{ value }}\n{% endfor %}")
    assert every.render(row).count("\n") == 5_001
