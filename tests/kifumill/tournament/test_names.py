from kifumill.arena.contest import LONGEST_NAME
from kifumill.tournament.names import Label, choose_names


def names(*players, earlier=None):
    labels = [Label(place, each, each.split()) for place, each in enumerate(players, 1)]
    return choose_names(labels, earlier or {})


def test_a_name_has_as_much_of_the_path_as_tells_it_apart():
    players = "/x/a/m.onnx", "/x/b/m.onnx", "/y/b/m.onnx", "/x/n.onnx", "/bin/e -m /x/n.onnx"
    assert names(*players) == ["a/m.onnx", "x/b/m.onnx", "y/b/m.onnx", "n.onnx", "e -m n.onnx"]


def test_the_same_player_again_is_known_by_its_place():
    assert names("/a/m.onnx", "random", "/a/m.onnx") == ["m.onnx", "random", "m.onnx#3"]


def test_a_newcomer_takes_no_earlier_name():
    earlier = {"m.onnx": "/a/m.onnx", "random": "random", "random#2": "random"}
    assert names("/b/m.onnx", "random", earlier=earlier) == ["b/m.onnx", "random#3"]


def test_long_and_odd_names_are_cut_and_harmless_but_distinct():
    found = names(*(f"\x1b[2J\udcff{'x' * 99}{middle}{'x' * 99}.onnx" for middle in "ab"))
    assert len(set(found)) == 2
    assert all(name.isprintable() and len(name) <= LONGEST_NAME for name in found)
