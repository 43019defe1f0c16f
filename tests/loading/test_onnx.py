"""ONNX files of linear models, whose robust accuracy is known exactly."""

import pickle
import sys

import numpy as np
import pytest
import torch
from linear import saved
from victims import attack, linear, lowest_linear_margins, standing

import robench
from robench.errors import InputError
from robench.execution.worker import pickled
from robench.loading.model_and_data import load_model_and_data
from robench.models.onnx_conversion import Converted

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx2pytorch")
pytest.importorskip("onnxruntime")

EPS, PGD = 8 / 255, "pgd:steps=6"
MODEL, (X, _) = linear(classes=4, shape=(3, 4, 4), count=16)
X = (X * 255).round() / 255
DATA = X, MODEL(X).argmax(1)
ROBUST = lowest_linear_margins(MODEL, DATA, EPS) > 0
WEIGHT, BIAS = (one.detach().numpy() for one in MODEL.parameters())

LINEAR = "flat = Flatten(x)  z = Gemm<transB = 1>(flat, weight, bias)"
FORMS = {
    "plain": ("float[N, 3, 4, 4] x", "float[N, 4] z", LINEAR),
    "batch of 1": (
        "float[1, 3, 4, 4] x",
        "float[1, 4] z",
        LINEAR.replace("flat = Flatten(x)", "row = Constant<value_ints = [1, 48]>()  flat = Reshape(x, row)"),
    ),
    "nhwc": ("float[N, 4, 4, 3] pixels", "float[N, 4] z", f"x = Transpose<perm = [0, 3, 1, 2]>(pixels)  {LINEAR}"),
    "rows": ("float[N, 48] x", "float[N, 4] z", LINEAR),
    "features first": ("float[N, 3, 4, 4] x", "float[N, 48] flat, float[N, 4] z", LINEAR),
    "softmax": ("float[1, 3, 4, 4] x", "float[1, 4] p", f"{LINEAR}  p = Softmax(z)"),
    "float16": (
        "float16[N, 3, 4, 4] x",
        "float16[N, 4] z",
        """shape = Constant<value_ints = [4, 3, 4, 4]>()  kernels = Reshape(weight, shape)
        w = Cast<to = 10>(kernels)  b = Cast<to = 10>(bias)  maps = Conv(x, w, b)  z = Flatten(maps)""",
    ),
    "scikit-learn": (
        "float[N, 48] x",
        "int64[N] label, seq(map(int64, float)) scores",
        f"""{LINEAR}  p = Softmax(z)  label = ArgMax<axis = 1, keepdims = 0>(p)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3]>(p)""",
    ),
}
ROUNDED = {
    "uint8": (
        "uint8[N, 3, 4, 4] bytes",
        "float[N, 4] z",
        f"top = Constant<value_float = 255.0>()  wide = Cast<to = 1>(bytes)  x = Div(wide, top)  {LINEAR}",
    ),
    "quantised": (
        "float[N, 3, 4, 4] pixels",
        "float[N, 4] z",
        f"""step = Constant<value_float = {1 / 255}>()  zero = Constant<value = uint8 {{0}}>()
        bytes = QuantizeLinear(pixels, step, zero)  x = DequantizeLinear(bytes, step, zero)  {LINEAR}""",
    ),
}
UNCONVERTIBLE = (
    "float[N, 48] x",
    "int64[N] label, float[N, 4] z",
    f"""label, z = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1, 2, 3],
    coefficients = {WEIGHT.flatten().tolist()}, intercepts = {BIAS.tolist()}>(x)""",
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(form=FORMS["plain"], name="model.onnx", bias=BIAS, external=False):
    inputs, outputs, nodes = form
    header = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {nodes} }}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (WEIGHT, bias), ("weight", "bias")))
    onnx.save(model, name, save_as_external_data=external, location="weights.data", size_threshold=0)
    return name


def with_converter_bug(monkeypatch, bug):
    forward = Converted.forward
    monkeypatch.setattr(Converted, "forward", lambda self, x: {"z": bug(x, forward(self, x)["z"])})


@pytest.mark.parametrize(("form", "name"), [("plain", "sieve"), *((form, PGD) for form in FORMS)])
def test_the_robust_images_are_the_exact_ones(form, name):
    row = attack(write(FORMS[form]), DATA, EPS, attack=name)
    assert 0 < ROBUST.sum() < len(X) == row.clean_correct
    assert torch.equal(standing(row), ROBUST)
    assert row.verdict == "ok" and row.backward_passes


@pytest.mark.parametrize("form", ROUNDED)
def test_rounding_is_attacked_with_bpda(form):
    row = attack(write(ROUNDED[form]), DATA, EPS, attack=PGD)
    assert torch.equal(standing(row), ROBUST)
    assert row.verdict == "suspect" and "bpda" in row.finding_codes


def test_a_model_that_does_not_convert_is_attacked_by_score_queries(cli, tmp_path):
    data = saved(tmp_path, *(one[~ROBUST] for one in DATA))
    command = "attack", "--model", write(UNCONVERTIBLE), "--dataset", data, "--eps", "0.1", "--allow-low-accuracy"
    ran = cli(*command, "--format", "json")
    (row,) = ran.rows
    assert "LinearClassifier" in ran.err and "score queries" in ran.err
    assert (row["robust_correct"], row["backward_passes"], row["verdict"]) == (0, 0, "suspect")
    assert "not_converted" in row["finding_codes"]
    assert cli(*command, "--attack", "pgd").status == 2


def test_a_transfer_matrix_takes_only_models_that_convert():
    options = {"dataset": DATA, "eps": EPS, "attack": PGD, "allow_low_accuracy": True}
    cells = robench.transfer_matrix([write(), write(FORMS["nhwc"], "nhwc.onnx")], **options)
    assert [standing(cell).tolist() for cell in cells] == [ROBUST.tolist()] * 4
    with pytest.raises(InputError, match="offers only scores"):
        robench.transfer_matrix([write(), write(UNCONVERTIBLE, "other.onnx")], **options)


def without_backward(x, z):
    return z.sigmoid().zero_() + z


@pytest.mark.parametrize("bug", [lambda x, z: z + 0.05 * z.flip(1), lambda x, z: z[:1].expand_as(z), without_backward])
def test_a_faulty_conversion_is_dropped(monkeypatch, bug):
    with_converter_bug(monkeypatch, bug)
    assert load_model_and_data(write(), dataset=DATA, allow_low_accuracy=True).access.name == "SCORES"


def test_a_conversion_that_differs_only_around_one_image_is_caught(monkeypatch):
    """It is right on that image itself, and makes it look robust."""
    data = tuple(one[~ROBUST] for one in DATA)
    x_clean, label = (one[-1] for one in data)

    def bug(x, z):
        distance = (x - x_clean).abs().flatten(1).amax(1, keepdim=True)
        return z + 200 * torch.minimum(distance, 2 * EPS - distance).relu() * torch.eye(4)[label]

    with_converter_bug(monkeypatch, bug)
    monkeypatch.setattr("robench.loading.model_check.check_conversion", lambda *arguments: None)
    row = attack(write(), data, EPS)
    assert row.verdict == "suspect" and "conversion_differs" in row.finding_codes
    assert row.robust_correct == 0
    (cell,) = robench.transfer_matrix(["model.onnx"], dataset=data, eps=EPS, attack="fgsm", allow_low_accuracy=True)
    assert "conversion_differs" in cell.finding_codes


def test_an_example_that_fools_only_the_conversion_does_not_count(monkeypatch):
    with_converter_bug(monkeypatch, lambda x, z: -z)
    monkeypatch.setattr("robench.loading.model_check.check_conversion", lambda *arguments: None)
    row = attack(write(), DATA, EPS, attack="fgsm")
    assert row.clean_correct == len(X) and standing(row)[ROBUST].all() and row.verdict == "suspect"


def test_external_weights_are_registered_and_identify_the_model(tmp_path):
    options = {"dataset": saved(tmp_path, *DATA), "allow_low_accuracy": True}
    (first,) = robench.attack(write(external=True), eps=EPS, attack="fgsm", **options)
    robench.add_model("mine", "model.onnx", **options)
    assert [entry.model for entry in robench.leaderboard()] == ["model.onnx"]

    graph = (tmp_path / "model.onnx").read_bytes()
    (tmp_path / "weights.data").unlink()
    write(bias=BIAS + np.float32([0, 0, 0, 1e-4]), external=True)
    assert (tmp_path / "model.onnx").read_bytes() == graph
    assert not robench.leaderboard()
    assert load_model_and_data("model.onnx", **options).checksum != first.model_checksum

    (registered,) = robench.attack("mine", eps=EPS, attack="fgsm", **options)
    assert (registered.model_checksum, registered.robust_bits) == (first.model_checksum, first.robust_bits)


@pytest.mark.parametrize(("form", "access"), [(FORMS["nhwc"], "GRADIENTS"), (UNCONVERTIBLE, "SCORES")])
def test_a_worker_needs_no_file(tmp_path, form, access):
    content = pickled(load_model_and_data(write(form, external=True), dataset=DATA, allow_low_accuracy=True))
    (tmp_path / "model.onnx").unlink()
    (tmp_path / "weights.data").unlink()
    received = pickle.loads(content)
    assert torch.allclose(received(X), MODEL(X), atol=1e-5)
    assert received.network.access.name == access


def test_a_link_to_a_file_without_a_suffix_is_loaded_again(tmp_path):
    (tmp_path / "link.onnx").symlink_to((tmp_path / write()).rename("blob"))
    first = load_model_and_data("link.onnx", dataset=DATA, allow_low_accuracy=True)
    assert load_model_and_data(first.origin["model"], dataset=DATA, allow_low_accuracy=True).checksum == first.checksum


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("attack --model absent.onnx", "absent.onnx"),
        ("attack --model truncated.onnx", "is damaged"),
        ("attack --model empty.onnx", "no ONNX graph"),
        ("attack --model alone.onnx", "weights.data"),
        ("attack --model two.onnx", "has 2 (x, mask)"),
        ("attack --model labels.onnx", "returns no scores"),
        ("attack --model model.onnx --layout nhwc", "--layout nhwc does not fit"),
        ("attack --model model.onnx --weights best.pth", "holds its own"),
        ("attack --arch small-cnn --weights model.onnx", "is a whole model"),
        ("train --from model.onnx --name tuned", "cannot be trained"),
        ("explain --model model.onnx --allow-low-accuracy --attack fgsm", "layers robench cannot read"),
        ("spectrum --model model.onnx --allow-low-accuracy", "layers robench cannot read"),
    ],
)
def test_what_cannot_work_is_refused(cli, tmp_path, command, message):
    inputs, outputs, nodes = FORMS["plain"]
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / write()).read_bytes()[:500])
    (tmp_path / "empty.onnx").touch()
    write(name="alone.onnx", external=True)
    (tmp_path / "weights.data").unlink()
    write((f"{inputs}, float[N] mask", outputs, nodes), "two.onnx")
    write((inputs, "int64[N, 1] label", f"{nodes}  label = ArgMax<axis = 1>(z)"), "labels.onnx")
    torch.save(MODEL.state_dict(), "best.pth")
    ran = cli(*command.split(), "--dataset", saved(tmp_path, *DATA), "--eps", "8/255")
    assert ran.status == 2 and message in ran.err


@pytest.mark.parametrize("module", ["onnx", "onnxruntime", "onnx2pytorch"])
def test_a_missing_library_names_the_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install 'robench\[onnx\]'"):
        attack(write(), DATA, EPS)
