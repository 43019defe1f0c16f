"""`--access` with callables as users write them, through the whole pipeline."""

import json

import numpy as np
import pytest
import torch
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC
from torch import nn
from victims import attack, linear

import robench
from robench import InputError
from robench.models.classifier import Classifier, Function

MODEL, DATA = linear(3, (1, 4, 4), count=20, pixels=(0.25, 0.75))
WEIGHT, BIAS = (one.detach().numpy() for one in MODEL.parameters())
EPS = 0.03
CLIENT = """
from victims import linear

def build():
    model, _ = linear(3, (1, 4, 4))
    return lambda x: model(x).argmax(1).tolist()
"""


def logits(x):
    return x.astype(np.float32).reshape(len(x), -1) @ WEIGHT.T + BIAS


class Service:
    def __init__(self, answer, fails_after=None):
        self.answer, self.fails_after, self.batches = answer, fails_after, []

    def __call__(self, x):
        if self.fails_after and sum(self.batches) > self.fails_after:
            raise ConnectionError("503")
        self.batches.append(len(x))
        return self.answer(x)


@pytest.mark.parametrize(
    ("access", "answer"),
    [
        ("scores", logits),
        ("scores", lambda x: [logits(x)]),
        ("scores", lambda x: {"label": logits(x).argmax(1), "scores": logits(x).tolist()}),
        ("scores", lambda x: [MODEL(image[None])[0] for image in x]),
        ("labels", lambda x: logits(x).argmax(1).tolist()),
        ("labels", lambda x: logits(x).argmax(1).astype(float)),
        ("labels", lambda x: {"confidence": logits(x).max(1), "id": np.arange(len(x)), "label": logits(x).argmax(1)}),
        ("labels", lambda x: [str(index) for index in logits(np.array(json.loads(json.dumps(x)))).argmax(1)]),
    ],
)
def test_every_form_gives_the_same_result_and_every_query_is_counted(access, answer):
    service, options = Service(answer), {"access": access, "queries": 30, "batch_size": 6}
    row = attack(service, DATA, EPS, **options)
    assert row.success_curve[:4] == attack(MODEL, DATA, EPS, **options).success_curve[:4]
    assert row.robust_correct < row.clean_correct == 20
    assert sum(service.batches) == row.forward_passes <= 20 * 30
    assert max(service.batches) == 6


def test_the_search_for_better_preprocessing_is_counted_and_finds_it():
    x = torch.rand(300, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    options = {"dataset": (x, MODEL(x).argmax(1)), "eps": 0, "access": "labels", "queries": 100, "store": False}
    (row,) = robench.attack(service := Service(MODEL), **options)
    assert sum(service.batches) == row.forward_passes
    with pytest.raises(InputError, match="--std 1/255"):
        robench.attack(lambda x: MODEL(x / 255), **options)


def test_a_scikit_learn_model_may_answer_with_names():
    names, (x, y) = np.array(["ant", "bee", "cat"]), DATA
    model = LogisticRegression().fit(x.flatten(1).numpy(), names[y])
    classifier = Classifier(Function(lambda x: model.predict(x.reshape(len(x), -1))), classes=list(names))
    row = attack(classifier, DATA, 0.2, access="labels", queries=30)
    assert row.robust_correct < row.clean_correct == (model.predict(x.flatten(1).numpy()) == names[y]).sum()


def test_a_model_that_changes_its_answer_for_the_judge_is_suspect():
    seen = set()

    def wary(x):
        is_new = torch.tensor([image.numpy().tobytes() not in seen for image in x])
        seen.update(image.numpy().tobytes() for image in x)
        distance = (x - DATA[0][0]).abs().amax((1, 2, 3))
        return is_new & (distance > 0) & (distance < 2 * EPS)

    row = attack(wary, (DATA[0][:1], [0]), EPS, access="labels", queries=50)
    assert (row.robust_correct, row.verdict) == (1, "suspect")
    assert "unconfirmed" in row.finding_codes


def test_a_class_that_the_data_lacks_is_a_wrong_answer():
    x = torch.full((4, 1, 4, 4), 0.1)
    service = Service(lambda x: 7 * (x.mean((1, 2, 3)) < 0.09))
    row = attack(service, (x, [0] * 4), EPS, access="labels", queries=30)
    assert [line.adversarial_prediction for line in row.per_image] == [7] * 4
    assert sum(service.batches) == row.forward_passes


@pytest.mark.parametrize(
    ("access", "good", "bad", "message"),
    [
        ("labels", lambda x: MODEL(x).argmax(1), lambda x: [99] * len(x), "now returns 99 for an image"),
        ("scores", MODEL, lambda x: MODEL(x)[:, :2], "changed in length, from 3 to 2"),
    ],
)
@pytest.mark.parametrize("after", [11, 100])
def test_answers_that_go_bad_during_the_run_stop_it(access, good, bad, message, after):
    service = Service(lambda x: bad(x) if sum(service.batches[:-1]) >= after else good(x))
    with pytest.raises(InputError, match=message):
        attack(service, DATA, EPS, access=access, queries=30)


def test_the_callers_own_module_is_run_in_evaluation_mode_and_left_as_it_was():
    model, seen = nn.Sequential(nn.Dropout(), MODEL).train(), []
    model.register_forward_pre_hook(lambda module, _: seen.append((module is model, torch.is_grad_enabled())))
    assert attack(model, DATA, EPS, access="scores", queries=10).verdict == "ok"
    assert set(seen) == {(True, False)}
    assert all(module.training for module in model.modules())


def test_a_run_resumes_after_a_failure_without_paying_twice():
    options = {"dataset": DATA, "eps": EPS, "access": "labels", "queries": 100, "allow_low_accuracy": True}
    (whole,) = robench.attack(Service(MODEL), **options)
    service = Service(MODEL, fails_after=whole.forward_passes // 2)
    with pytest.raises(InputError, match=r"(?s)ConnectionError: 503.*The same command resumes"):
        robench.attack(service, **options)
    service.fails_after = None
    (row,) = robench.attack(service, **options)
    assert (row.robust_bits, row.success_curve) == (whole.robust_bits, whole.success_curve)
    checks_and_clean_images = 11 + 20
    assert sum(service.batches) - checks_and_clean_images == row.forward_passes == whole.forward_passes


def test_models_with_the_same_labels_but_other_weights_are_told_apart():
    def scaled(weight):
        return lambda x: (logits(x) * weight).argmax(1)

    rows = [attack(scaled(np.array([size])), DATA, 0, access="labels") for size in (1.0, 2.0, 1.0)]
    assert rows[0].model_checksum == rows[2].model_checksum != rows[1].model_checksum


@pytest.mark.parametrize(("samples", "queries"), [(1, 5), (20, 4)])
def test_a_budget_too_small_for_the_checks_is_not_exceeded(samples, queries):
    with pytest.raises(InputError, match="too small"):
        attack(service := Service(MODEL), DATA, EPS, access="labels", queries=queries, samples=samples)
    assert sum(service.batches) <= samples * queries


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"queries": 10}, "--queries needs --access"),
        (MODEL, {"access": "labels", "budget": 10}, "did you mean 'queries'"),
        (MODEL, {"access": "logits"}, "--access must be"),
        (MODEL, {"access": "scores", "queries": 0}, "--queries"),
        (MODEL, {"access": "scores", "norm": "dct"}, "not under dct"),
        (MODEL, {"access": "scores", "attack": "square"}, "cannot run square"),
        (MODEL, {"access": "scores", "steps": 5}, "--steps does not go with --access"),
        (MODEL, {"access": "labels", "target": 1}, "--target needs --access scores"),
        (MODEL, {"access": "labels", "surrogate": lambda x: MODEL(x).detach()}, "--surrogate: it gives no gradient"),
        (Classifier(MODEL, access="labels"), {"access": "scores"}, "more than the model's labels"),
        (lambda x: MODEL(x).argmax(1), {"access": "scores"}, "use --access labels"),
        (lambda x: ["cat"] * len(x), {"access": "labels"}, "'cat' is neither a number nor the name of a class"),
        (lambda x: [-1] * len(x), {"access": "labels"}, "count from 0"),
        (Classifier(Function(lambda x: [3] * len(x)), classes=[*"abc"]), {"access": "labels"}, "stay below 3"),
        (lambda x: {"p": logits(x).max(1), "label": logits(x).argmax(1)}, {"access": "scores"}, "use --access labels"),
        (LogisticRegression(), {}, r"lambda x: model\.predict_proba.*--access scores"),
        (lambda: SVC(), {}, r"lambda x: model\.predict\(.*--access labels"),
        (MODEL, {"attack": "bsr:copies=0"}, "in bsr:copies=0, copies must be greater than 0"),
        (MODEL, {"attack": "pgd", "norm": "l1"}, "sieve, minimal or autoattack"),
        (lambda x: [0], {"access": "labels"}, r"for 7 images it returned \[0\]"),
    ],
)
def test_refusals_name_their_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        attack(model, DATA, EPS, **options)


def test_a_result_is_labelled_in_every_format_and_ranks_by_itself(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "client.py").write_text(CLIENT)
    (tmp_path / "nets.py").write_text(CLIENT.replace("lambda x: model(x).argmax(1).tolist()", "model"))
    np.savez("data.npz", images=DATA[0].numpy(), labels=DATA[1].numpy())
    threats = [{"eps": EPS}, {"eps": EPS, "access": "scores", "queries": 20}]
    models = ["nets.py:build", {"model": "client.py:build", "access": "labels", "queries": 30}]
    gates = [{"floor": "1%"}, {"baseline": "baseline.json"}]
    for name, its_models, its_threats in (("a.yaml", models[:1], threats), ("b.yaml", models, threats[:1])):
        suite = {"models": its_models, "data": "data.npz", "threats": its_threats, "attacks": "fgsm", "gates": gates}
        (tmp_path / name).write_text(yaml.safe_dump(suite))
        robench.run(name, update_baselines=True)
        result = robench.run(name)
        assert [len(row.gates) for row in result.results] == [2, 2]
    for form, wide in (("table", False), ("latex", True), ("html", False)):
        assert "labels only, 30 queries" in robench.format_results(result, form, wide=wide)
    assert robench.format_results(result, "csv").splitlines()[0].count("access,queries,success_curve") == 1
    boards = {(entry.threat, entry.rank) for entry in robench.leaderboard(eps=EPS)}
    assert boards == {("linf 0.03", 1), ("linf 0.03, scores, 20 queries", 1), ("linf 0.03, labels, 30 queries", 1)}
    line = f"attack --model client.py:build --dataset data.npz --eps {EPS} --access labels --queries 30 --format json"
    assert cli(*line.split()).rows[0]["robust_bits"] == result.results[1].robust_bits


def test_a_budget_that_the_checks_almost_use_up_is_refused_with_the_least_that_will_do():
    options = {"dataset": DATA, "eps": EPS, "access": "scores", "store": False}
    for queries in (3, 5, 9):
        with pytest.raises(InputError, match="at least --queries 10"):
            robench.attack(MODEL, queries=queries, **options)
    assert robench.attack(MODEL, queries=10, **options)


def test_a_numpy_model_without_access_is_refused_at_once(capsys):
    with pytest.raises(InputError, match=r"returned ndarray.*--access scores or --access labels$"):
        attack(lambda x: print(len(x)) or logits(np.asarray(x)), DATA, EPS)
    assert capsys.readouterr().err == "2\n"
    with pytest.raises(InputError, match=r"takes NumPy arrays.*--access labels$"):
        attack(logits, DATA, EPS)


@pytest.mark.parametrize("answer", [logits, lambda x: logits(np.asarray(x)).argmax(1).tolist()])
def test_corruptions_take_a_numpy_model(answer):
    options = {"dataset": DATA, "corruption": "gaussian_noise", "batch_size": 8, "store": False}
    rows, expected = (robench.corruptions(model, **options) for model in (answer, MODEL))
    assert [row.correct for row in rows] == [row.correct for row in expected]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 8.9 / 255), ("l2", 0.1)])
@pytest.mark.parametrize("access", ["scores", "labels"])
def test_examples_survive_rounding_within_the_budget(access, norm, eps, tmp_path):
    options = {"access": access, "queries": 100, "norm": norm}
    row = attack(service := Service(MODEL), DATA, eps, save_adversarial=tmp_path / "saved", **options)
    assert sum(service.batches) == row.forward_passes <= 20 * 100
    assert row.robust_bits == attack(MODEL, DATA, eps, **options).robust_bits
    assert attack(MODEL, tmp_path / "saved", 0).clean_correct <= row.robust_correct < 20


@pytest.mark.parametrize(
    ("threat", "message"),
    [
        ({"access": "scores"}, "`access: scores`, but the model service has `access: labels`"),
        ({"access": "labels", "queries": 100}, "`queries: 100`, but the model service has `queries: 20`"),
    ],
)
def test_a_suite_refuses_a_threat_model_that_contradicts_the_model(threat, message, tmp_path):
    model = {"model": "client.py:build", "name": "service", "access": "labels", "queries": 20}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"models": [model], "threats": [{"eps": EPS} | threat]}))
    with pytest.raises(InputError, match=message):
        robench.run(tmp_path / "suite.yaml")


@pytest.mark.parametrize(("in_data", "in_model", "message"), [(1, 0, "add --class-map 1-based"), (0, 1, "subtract 1")])
def test_classes_that_count_from_one_are_named_as_the_cause(in_data, in_model, message):
    options = {"dataset": (DATA[0], DATA[1] + in_data), "eps": EPS, "access": "labels", "queries": 30, "store": False}
    with pytest.raises(InputError, match=message):
        robench.attack(lambda x: logits(x).argmax(1) + in_model, **options)


def test_repeating_a_run_asks_for_the_callable_again():
    row = attack(logits, DATA, EPS, access="scores", queries=30)
    with pytest.raises(InputError, match="pass it again"):
        robench.attack(**row.repeat)
    (again,) = robench.attack(**row.repeat | {"model": logits, "dataset": DATA})
    assert again.robust_bits == row.robust_bits
