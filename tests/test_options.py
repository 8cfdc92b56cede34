import numpy as np
import pytest

from handhold.errors import InputError
from handhold.options import Options, clip_box, parse_options

NAMES = ["006_mustard_bottle", "025_mug", "My Cup"]


def refusal(**raw):
    with pytest.raises(InputError) as caught:
        parse_options(raw, NAMES)
    return caught.value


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
