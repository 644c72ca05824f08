import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from kifumill_core.network.onnx import intake
from kifumill_core.network.onnx.intake import ModelSpec, check_model, parse_model, read_model
from kifumill_core.system.errors import KifumillError
from tests.models import edit_weight, foreign_model


def refusal(model):
    with pytest.raises(KifumillError) as caught:
        check_model(model if isinstance(model, bytes) else model.SerializeToString())
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "spec"),
    [
        ({}, ModelSpec(57, None)),
        ({"hand_planes": 119}, ModelSpec(119, None)),
        ({"hand_planes": 86}, ModelSpec(86, None)),
        ({"batch": 4}, ModelSpec(57, 4)),
        ({"batch": None}, ModelSpec(57, None)),
        ({"recurrent": True}, ModelSpec(57, None, reads_history=True)),
        ({"opset": 9}, ModelSpec(57, None)),
    ],
)
def test_every_form_of_dlshogis_layout_is_taken(options, spec):
    assert check_model(foreign_model(**options).SerializeToString()) == spec


def test_another_shape_is_refused_with_what_was_expected():
    message = refusal(foreign_model(hand_planes=58))
    assert "input2 [batch, 58, 9, 9]" in message and "57, 119 or 86" in message

    renamed = foreign_model()
    renamed.graph.output[0].name = "policy"
    assert "['policy', 'output_value']" in refusal(renamed) and "output_policy" in refusal(renamed)

    longer = foreign_model(recurrent=True)
    longer.graph.input[2].type.tensor_type.shape.dim[1].dim_value = 32
    assert "history must be int32 [batch, 16]" in refusal(longer)

    doubles = foreign_model()
    doubles.graph.input[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    assert "input1 that is not float32" in refusal(doubles)


def test_the_real_shape_of_an_output_counts_and_not_the_declared_one():
    model = foreign_model()
    for index in (14, 15):  # the policy head
        edit_weight(model, index, lambda weights: weights[:26])
    assert "output_policy [3, 2106]" in refusal(model)


def test_a_value_without_its_sigmoid_is_refused():
    assert "sigmoid" in refusal(edit_weight(foreign_model(sigmoid=False), -1, lambda b: b + 9))


def test_nan_is_refused_whether_stored_or_computed():
    assert "NaN in 'w0'" in refusal(edit_weight(foreign_model(), 0, lambda w: w * np.nan))
    overflowing = edit_weight(foreign_model(), 14, lambda w: np.sign(w) * 3e38)
    assert "returns NaN or infinity" in refusal(overflowing)


def test_a_model_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(intake, "_TRIAL_SECONDS", 0.05)
    kinds = {"step": TensorProto.INT64, "go": TensorProto.BOOL, "x": TensorProto.FLOAT}
    kinds |= {"on": TensorProto.BOOL, "y": TensorProto.FLOAT}
    ports = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    for port in ports[:2]:
        port.type.tensor_type.shape.SetInParent()
    nodes = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Abs", ["x"], ["y"])]
    body = helper.make_graph(nodes, "body", ports[:3], ports[3:])
    model = foreign_model()
    model.graph.node[-1].output[0] = "chance"
    model.graph.node.append(
        helper.make_node("Loop", ["", "", "chance"], ["output_value"], body=body)
    )
    assert "never ends" in refusal(model)


def outside_tensor():
    tensor = TensorProto(name="secret", data_type=TensorProto.FLOAT, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="secret.bin")
    return tensor


def constant(**attribute):
    return helper.make_node("Constant", [], ["secret"], **attribute)


def branching(inner):
    """A node that holds `inner` two subgraphs deep."""
    for _ in range(2):
        branch = helper.make_graph([inner], "branch", [], [])
        inner = helper.make_node("If", ["flag"], ["x"], then_branch=branch, else_branch=branch)
    return inner


def function_of(node, name="Local", domain="local"):
    opsets = [helper.make_opsetid(each, 17 if each == "" else 1) for each in {"", node.domain}]
    return helper.make_function(domain, name, node.input, node.output, [node], opsets)


def calling(function):
    """A model whose last node is a call of the function."""
    model = foreign_model()
    model.functions.append(function)
    domains = {function.domain, *(node.domain for node in function.node)} - {""}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    model.graph.node[-1].op_type, model.graph.node[-1].domain = function.name, function.domain
    return model


def sparse(part):
    inside = numpy_helper.from_array(np.zeros(1, np.int64), "inside")
    return onnx.SparseTensorProto(**{"values": inside, "indices": inside, part: outside_tensor()})


HIDING_PLACES = {
    "initializer": lambda m: m.graph.initializer.append(outside_tensor()),
    "attribute": lambda m: m.graph.node.append(constant(value=outside_tensor())),
    "list attribute": lambda m: m.graph.node.append(constant(values=[outside_tensor()])),
    "subgraph": lambda m: m.graph.node.append(branching(constant(value=outside_tensor()))),
    "sparse values": lambda m: m.graph.sparse_initializer.append(sparse("values")),
    "sparse indices": lambda m: m.graph.node.append(constant(sparse_value=sparse("indices"))),
    "function": lambda m: m.functions.append(function_of(constant(value=outside_tensor()))),
    "function default": lambda m: m.functions.add().attribute_proto.add(t=outside_tensor()),
    "training": lambda m: m.training_info.add().algorithm.initializer.append(outside_tensor()),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_tensor_in_another_file_is_refused_wherever_it_is(place, tmp_path, monkeypatch):
    (tmp_path / "secret.bin").write_bytes(bytes(4))
    monkeypatch.chdir(tmp_path)
    model = foreign_model()
    HIDING_PLACES[place](model)
    assert "'secret' in another file" in refusal(model)


@pytest.mark.parametrize(
    ("kind", "domain"), [("EPContext", "com.microsoft"), ("Mine", "my.ops"), ("EPContext", "")]
)
def test_operators_that_are_not_standard_are_refused_wherever_they_are(kind, domain):
    node = helper.make_node(kind, ["x"], ["y"], domain=domain, ep_cache_context="engine.bin")
    for holder in (node, branching(node)):
        model = foreign_model()
        model.graph.node.append(holder)
        assert f"non-standard operator '{kind}'" in refusal(model)
    assert kind in refusal(calling(function_of(node)))


def test_a_local_function_is_inlined_and_cannot_stand_for_a_vendors_operator():
    sigmoid = helper.make_node("Sigmoid", ["x"], ["y"])
    data = calling(function_of(sigmoid, "EPContext", "com.microsoft")).SerializeToString()
    assert check_model(data) == ModelSpec(57, None)
    assert parse_model(data)[0].graph.node[-1].op_type == "Sigmoid"


def test_a_function_that_calls_itself_is_refused():
    again = helper.make_node("Local", ["x"], ["y"], domain="local")
    assert "invalid" in refusal(calling(function_of(again)))


def test_fields_that_we_cannot_read_do_not_reach_the_runtime():
    unknown_field = b"\xfa\x3e\x06hidden"
    model, _ = parse_model(foreign_model().SerializeToString() + unknown_field)
    assert b"hidden" not in model.SerializeToString()


def test_damaged_models_give_a_clean_error():
    data, rng = foreign_model().SerializeToString(), random.Random(0)
    for junk in (b"", b"PK\x03\x04", data[: len(data) // 2]):
        assert "not an ONNX model" in refusal(junk)
    refused = 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.choice([rng.randrange(700), -rng.randrange(1, 200)])] = rng.randrange(256)
        try:
            check_model(bytes(damaged))
        except KifumillError:
            refused += 1
    assert refused > 75


@pytest.fixture
def split_model(tmp_path):
    path = tmp_path / "models" / "net.onnx"
    path.parent.mkdir()
    onnx.save(foreign_model(), path, save_as_external_data=True, location="net.onnx.data")
    return path


def test_a_side_file_is_inlined(split_model):
    assert "another file" in refusal(split_model.read_bytes())
    assert read_model(split_model) == foreign_model().SerializeToString()


def test_a_link_to_a_model_finds_the_side_file_beside_its_target(split_model, tmp_path):
    (tmp_path / "best.onnx").symlink_to(split_model)
    assert read_model(tmp_path / "best.onnx") == foreign_model().SerializeToString()


@pytest.mark.parametrize("fault", ["missing", "short", "outside"])
def test_a_bad_side_file_is_named(split_model, fault):
    side = split_model.with_suffix(".onnx.data")
    if fault == "short":
        side.write_bytes(side.read_bytes()[:-100])
    else:
        side.rename(side.parent.parent / side.name)
    if fault == "outside":
        model = onnx.load(split_model, load_external_data=False)
        for tensor in model.graph.initializer:
            for entry in tensor.external_data[:1]:
                entry.value = f"../{side.name}"
        split_model.write_bytes(model.SerializeToString())
    with pytest.raises(
        KifumillError, match=r"net\.onnx: cannot read its weights from .*onnx\.data"
    ):
        read_model(split_model)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(KifumillError, match=r"none\.onnx: No such file"):
        read_model(tmp_path / "none.onnx")
