import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handhold.errors import InputError
from handhold.options import (
    ANSWER_OPTIONS,
    OPTIONS,
    AnswerOptions,
    Options,
    clip_box,
    parse_options,
    parse_query,
    to_query,
)

NAMES = ["006_mustard_bottle", "025_mug", "My Cup"]
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)

COORDINATE, FOCAL = st.floats(-1e6, 1e6), st.floats(1, 1e6)
SPAN = st.lists(COORDINATE, min_size=2, max_size=2, unique=True).map(sorted)
BOX = st.tuples(SPAN, SPAN).map(lambda spans: (spans[0][0], spans[1][0], spans[0][1], spans[1][1]))
VALID = {
    "object": st.sampled_from([*NAMES, "none", "auto"]),
    "hand": st.sampled_from(["left", "right", "auto"]),
    "intrinsics": st.tuples(FOCAL, FOCAL, COORDINATE, COORDINATE),
    "box": BOX,
    "hand_box": BOX,
    "max_hands": st.integers(1, 8),
    "wrist_depth": st.floats(0.01, 100),
    "contact_threshold": st.floats(0, 1),
}
PIECES = st.sampled_from(["nan", "inf", "left", "1e999", *"0129.,;-e[] \0é٣\ud800"])
ANYTHING = st.recursive(
    st.lists(PIECES).map("".join) | st.floats() | st.integers() | st.booleans() | st.binary(),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=9,
)


def refusal(**raw):
    with pytest.raises(InputError) as caught:
        parse_options(raw, NAMES)
    return caught.value


def test_the_defaults_are_the_documented_ones():
    options, answer = parse_query([], NAMES)
    set_by_default = {name: value for name, value in (asdict(options) | asdict(answer)).items() if value is not None}
    assert set_by_default == {
        "object": "auto",
        "hand": "auto",
        "contact_threshold": 0.005,
        "max_hands": 4,
        "mesh": True,
    }


@seeded
@given(st.fixed_dictionaries({}, optional=VALID))
def test_python_values_a_query_and_parsed_options_all_mean_the_same(raw):
    options = parse_options(raw, NAMES)
    assert parse_query(to_query(raw).items(), NAMES) == (options, AnswerOptions())
    assert parse_options(asdict(options), NAMES) == options
    assert all(getattr(options, name) == value for name, value in raw.items() if not name.endswith("box"))


@seeded
@given(BOX)
def test_a_box_grows_by_less_than_a_pixel_on_each_side(box):
    x0, y0, x1, y1 = parse_options({"box": box}, NAMES).box
    assert x0 <= box[0] < x0 + 1 and y0 <= box[1] < y0 + 1 and x1 - 1 < box[2] <= x1 and y1 - 1 < box[3] <= y1


@settings(seeded, max_examples=50)
@given(ANYTHING)
def test_any_value_is_read_or_refused_under_its_options_name(value):
    for name in OPTIONS:
        try:
            options = parse_options({name: value}, NAMES)
        except InputError as error:
            assert error.field == name
        else:
            assert parse_options(asdict(options), NAMES) == options


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if "minimum" in option.kind.schema()])
def test_the_limits_in_the_schema_are_those_of_the_parser(name):
    schema = OPTIONS[name].kind.schema()
    for limit, beyond in ((schema["minimum"], -math.inf), (schema["maximum"], math.inf)):
        assert getattr(parse_options({name: limit}, NAMES), name) == limit
        assert refusal(**{name: math.nextafter(limit, beyond)}).field == name


def test_the_form_of_an_answer_is_an_option_of_http_alone():
    assert parse_query([("Mesh", "no"), ("format", "GLB")], NAMES)[1] == AnswerOptions(mesh=False, format="glb")
    assert all(refusal(**{name: "1"}).code == "unknown_option" for name in ANSWER_OPTIONS)


def test_nothing_is_required():
    assert parse_options({}, NAMES) == parse_options({"box": None, "hand": None}, NAMES) == Options()


@pytest.mark.parametrize(
    ("name", "expected", "spellings"),
    [
        (
            "object",
            "006_mustard_bottle",
            ["006_MUSTARD_BOTTLE", "mustard_bottle", " Mustard Bottle ", "mustard-bottle"],
        ),
        ("object", "My Cup", ["my_cup"]),
        ("object", "none", ["None"]),
        ("hand", "left", ["LEFT", " left\n", '"left"']),
        (
            "box",
            (1, 2, 30, 40),
            ["1,2,30,40", "[1, 2, 30, 40]", "(1 2 30 40)", "1.5;2;29.2;40", np.array([1, 2, 30, 40])],
        ),
        (
            "intrinsics",
            (600, 610, -20.5, 128),
            [
                "6e2, 610, -20.5, 128",
                "[[600,0,-20.5],[0,610,128],[0,0,1]]",
                [[600, 0, -20.5], [0, 610, 128], [0, 0, 1]],
            ],
        ),
        ("hand_box", (1, 2, 30, 40), ["1.5,2,29.2,40"]),
        ("max_hands", 2, ["2", "2.0", np.int64(2)]),
        ("wrist_depth", 0.5, [" .5 ", "[0.5]", np.float32(0.5)]),
        ("contact_threshold", 0, ["0"]),
    ],
)
def test_spellings(name, expected, spellings):
    for value in [expected, *spellings]:
        assert parse_options({name: value}, NAMES) == Options(**{name: expected})


def test_names_in_another_case():
    assert parse_options({"Wrist-Depth": 1, " HAND ": "left"}, NAMES) == Options(hand="left", wrist_depth=1)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hand", ["both", "", 1]),
        ("intrinsics", ["0,600,1,1", "600,-600,1,1", "nan,1,1,1", "600,600,inf,1", "1e300,1,1,1", "1,2,3", "a,b,c,d"]),
        ("intrinsics", [[[600, 0, 0], [0, 600, 0], [128, 128, 1]], [1, [2, 3]], {"fx": 1}, [10**400] * 4]),
        ("box", ["5,5,5,9", "9,0,1,5", "0,0,nan,5", "1,2,3,4,5", "", "[]"]),
        ("hand_box", ["5,5,5,9", "1,2,3"]),
        ("max_hands", ["0", "9", "1.5", "two", "", True]),
        ("wrist_depth", ["0", "-1", "nan", "450", "0,5", True]),
        ("contact_threshold", ["-0.001", "5", float("nan"), "5mm"]),
    ],
)
def test_a_bad_value_names_its_field(name, values):
    for value in values:
        error = refusal(**{name: value})
        assert (error.code, error.field) == ("invalid_option", name)
        assert name in str(error)


def test_misspellings_get_a_suggestion():
    option, thing = refusal(intrinsic="1"), refusal(object="mustard")
    assert (option.code, option.field) == ("unknown_option", "intrinsic") and "`intrinsics`" in str(option)
    assert (thing.code, thing.field) == ("unknown_object", "object") and "006_mustard_bottle?" in str(thing)


def test_an_option_given_twice():
    error = refusal(hand="left", Hand="left")
    assert (error.code, error.field) == ("repeated_option", "hand")


def test_long_text_is_not_echoed_whole():
    assert len(str(refusal(box="9," * 10_000))) < 200


def test_a_box_is_clipped_to_the_image():
    assert clip_box((-5, 3, 500, 7), 64, 48) == (0, 3, 64, 7)
    for box in [(64, 0, 70, 10), (0, -9, 10, 0)]:
        with pytest.raises(InputError, match="outside the 64×48 image") as caught:
            clip_box(box, 64, 48)
        assert caught.value.field == "box"
