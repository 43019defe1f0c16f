import json
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml
from long_runs import A_CHUNK_IS_KEPT, linear_images, project, weights, without, write_images  # noqa: F401

import robench
from robench.execution.chunk import Chunk
from robench.suites.plan import SuitePlan

pytestmark = pytest.mark.usefixtures("project", "short_recheck")

HEAD = """\
models:
  - name: net
    model: nets.py:Net
data:
  dataset: data.npz
threats:
  - eps: 0.02
attacks: [pgd:steps=3]
"""
REPORTS = ["--junit", "gates.xml", "--summary", "summary.md"]


def suite(gates="", head=HEAD):
    Path("suite.yaml").write_text(head + (f"gates: [{gates}]\n" if gates else ""), encoding="utf-8")
    return "suite.yaml"


def junit():
    return ElementTree.parse("gates.xml").getroot()


@pytest.fixture
def no_work(monkeypatch):
    def forbid():
        monkeypatch.setattr(Chunk, "run", lambda *_: pytest.fail("work began"))

    return forbid


def test_results_are_the_true_ones_and_those_of_attack(cli):
    ran = cli("run", suite(head=HEAD.replace("pgd:steps=3", "sieve")), "--format", "json")
    x, y = linear_images(120)
    x, w = x.reshape(120, 1, 16), weights().numpy()
    lead = w[y][:, None] - w
    worst = ((np.clip(x - 0.02 * np.sign(lead), 0, 1) - 0.5) * lead).sum(2)
    assert ran.status == 0 and ran.rows[0]["robust_correct"] == (worst >= 0).all(1).sum()
    assert robench.attack(**ran.rows[0]["repeat"])[0].robust_bits == ran.rows[0]["robust_bits"]


def test_a_threat_tunes_its_attacks_as_the_options_do():
    tuning = {"steps": 2, "step_size": "1/255", "restarts": 2, "random_start": False}
    head = HEAD.replace("eps: 0.02", json.dumps({"eps": 0.02, **tuning})).replace("pgd:steps=3", "pgd")
    (row,) = robench.run(suite("{baseline: base.json}", head), update_baselines=True).results
    (direct,) = robench.attack("nets.py:Net", dataset="data.npz", attack="pgd", eps=0.02, **tuning)
    assert (row.robust_bits, row.backward_passes) == (direct.robust_bits, direct.backward_passes)
    with pytest.raises(robench.InputError, match="other attacks or settings"):
        robench.run(suite("{baseline: base.json}", head.replace('"steps": 2', '"steps": 3')))


def test_floors_on_estimates_and_lower_bounds(cli):
    (row,) = robench.run(suite()).results
    exact, between = f"{row.robust_correct}/120", (row.robust_accuracy + row.interval[0]) / 2
    gates = [
        f"{{floor: {between}}}",
        f"{{floor: {between}, bound: lower}}",
        f"{{floor: {exact}}}",
        "{floor: 99%}",
        "{floor: 99%, accuracy: clean}",
        "{floor: 99%, accuracy: clean, bound: lower}",
    ]
    ran = cli("run", suite(", ".join(gates)), "--format", "json", *REPORTS)
    outcomes = [gate["outcome"] for gate in ran.rows[0]["gates"]]
    assert outcomes == ["passed", "failed", "passed", "failed", "passed", "failed"]
    assert ran.status == 1 and ran.err.count("Gate failed") == 3
    assert [case.find("failure") is None for case in junit().iter("testcase")] == [one == "passed" for one in outcomes]
    assert (junit().get("tests"), junit().get("failures"), junit().get("errors")) == ("6", "3", "0")
    assert Path("summary.md").read_text(encoding="utf-8").startswith("## suite: failed\n")


def test_gates_choose_their_results_and_judge_the_worst_case():
    head = """
models: [nets.py:Net, {name: twin, model: "nets.py:Net"}]
data: [data.npz, {name: few, dataset: data.npz, samples: 30}]
threats:
  - eps: 2/255, 0.02
    attacks: [fgsm, "pgd:steps=2"]
  - {norm: L2, eps: 0.02}
attacks: fgsm
"""
    result = robench.run(suite("{floor: 1%, model: twin, data: few, eps: 0.02}, {floor: 1%, accuracy: clean}", head))
    assert len(result.results) == 2 * 2 * (2 * 3 + 1) and result.passed
    robust = [(row.attack, gate.subject) for row in result.results for gate in row.gates if "robust" in gate.gate]
    assert robust == [("worst-case", "twin on few, linf 0.02"), ("fgsm", "twin on few, l2 0.02")]
    assert len(result.gates) == 2 + 4


def test_paths_are_taken_from_the_suites_folder(tmp_path, monkeypatch):
    torch.save({"head.weight": weights()}, "w.pt")
    Path("map.json").write_text('{"0": 0, "1": 1, "2": 2, "3": 3}')
    suite("{baseline: base.json}", HEAD.replace("data:", "    weights: w.pt\n    class_map: map.json\ndata:"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_images("data.npz", 7)
    assert robench.run("../suite.yaml", update_baselines=True).results[0].samples == 120
    assert robench.run("../suite.yaml").passed and (tmp_path / "base.json").exists()


def test_a_suspect_result_is_inconclusive_and_not_green(cli):
    Path("layers.py").write_text(Path("layers.py").read_text().replace("- 0.5", "- 0.5 + torch.randn(16) / 1000"))
    ran = cli("run", suite("{floor: 1%}, {floor: 1%, accuracy: clean}"), *REPORTS)
    assert ran.status == 3 and (junit().get("errors"), junit().get("failures")) == ("1", "0")
    assert cli("run", "suite.yaml", "--allow-suspect").status == 0
    assert cli("run", suite("{floor: 1%, allow_suspect: true}")).status == 0
    assert cli("run", suite("{floor: 1%}, {floor: 99%}")).status == 1


def test_a_regression_fails_and_the_baseline_stays(cli):
    assert cli("run", suite("{baseline: base.json}, {floor: 50%}"), "--update-baselines").status == 0
    stored = Path("base.json").read_bytes()
    assert cli("run", "suite.yaml").status == 0
    Path("layers.py").write_text(Path("layers.py").read_text().replace("- 0.5", "- 0.1"))
    ran = cli("run", suite("{baseline: base.json}", HEAD.replace("data:", "    allow_low_accuracy: true\ndata:")))
    assert ran.status == 1 and re.search(r"\d+ lost, \d+ gained", ran.err)
    suite("{baseline: base.json}, {floor: 90%}", HEAD.replace("data:", "    allow_low_accuracy: true\ndata:"))
    assert cli("run", "suite.yaml", "--update-baselines").status == 1
    assert Path("base.json").read_bytes() == stored


def baseline(cli, *changes):
    options = {"--dataset": "data.npz", "--eps": "0.02", "--attack": "pgd", "--steps": "3"}
    options |= dict(zip(changes[::2], changes[1::2], strict=True))
    arguments = [part for pair in options.items() for part in pair]
    assert cli("attack", "--model", "nets.py:Net", *arguments, "--output", "base.json").status == 0


def test_any_result_of_attack_is_a_baseline(cli):
    baseline(cli, "--attack", "fgsm,pgd", "--eps", "0.01,0.02")
    (gate,) = robench.run(suite("{baseline: base.json}")).gates
    assert gate.outcome == "passed" and "the baseline nets.py:Net" in gate.reason


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (["--samples", "119"], "other images"),
        (["--dataset", "other.npz"], "other images"),
        (["--eps", "0.021"], "another threat model"),
        (["--norm", "l2"], "another threat model"),
        (["--steps", "30"], "other attacks or settings"),
        (["--attack", "cw"], "other attacks or settings"),
        (["--target", "1"], "no untargeted results"),
    ],
)
def test_an_unlike_baseline_is_refused_before_any_work(cli, no_work, changes, complaint):
    write_images("other.npz", 120, seed=1)
    baseline(cli, *changes)
    no_work()
    ran = cli("run", suite("{baseline: base.json}"))
    assert ran.status == 2 and "line 9: gates[0].baseline: " in ran.err and complaint in ran.err


def test_a_baseline_without_its_per_image_results_is_refused(cli):
    baseline(cli)
    stored = json.loads(Path("base.json").read_text())
    stored["results"][0]["robust_bits"] = ""
    Path("base.json").write_text(json.dumps(stored))
    assert "damaged" in cli("run", suite("{baseline: base.json}")).err


@pytest.mark.parametrize(("typed", "stated"), [("0", "0 points"), ("1%", "1 point"), ("0.02", "2 points")])
def test_the_outcome_states_the_tolerance(cli, typed, stated):
    baseline(cli)
    (gate,) = robench.run(suite(f"{{baseline: base.json, tolerance: {typed}}}")).gates
    assert f"tolerance {stated})" in gate.reason


@pytest.mark.parametrize(
    ("attacks", "named"), [("fgsm", "fgsm"), ("fgsm, pgd:steps=3", "fgsm and pgd:steps=3"), ("fgsm, sieve", None)]
)
def test_junit_says_when_only_weak_attacks_ran(cli, attacks, named):
    head = HEAD.replace("pgd:steps=3", attacks).replace("data.npz", "data.npz\n  samples: 20")
    assert cli("run", suite("{floor: 1%}, {floor: 1%, accuracy: clean}", head), *REPORTS).status == 0
    robust, clean = ([case.get("name"), case.findtext("system-out")] for case in junit().iter("testcase"))
    assert all(f"{named} alone" in text if named else "alone" not in text for text in robust)
    assert "alone" not in str(clean)


MISTAKES = [
    ("attacks:", "atacks:", "line 8: atacks: unknown key 'atacks': did you mean 'attacks'?"),
    ("  dataset: data.npz", "  dataset: data.npz\n  sample: 5", "line 6: data.sample: unknown key 'sample': did you"),
    ("  dataset: data.npz", "  dataset: data.npz\n  samples: 0", "line 6: data.samples: should be greater than 0"),
    ("  dataset: data.npz", "  dataset: data.npz\n  samples: 500", "line 6: data.samples: there are only 120 images"),
    ("data.npz", "gone.npz", "line 5: data.dataset: gone.npz is neither"),
    ("data.npz", "empty.npz", "holds no images"),
    ("data:", "    weights: gone.pt\ndata:", "line 4: models[0].weights: the file"),
    ("data:", "    mean: 128\ndata:", "line 4: models[0].mean: "),
    ("data:", "  - nets.py:Nett\ndata:", "line 4: models[1]: unknown factory 'Nett'"),
    ("data:", "  - {name: net, model: small-cnn}\ndata:", "line 4: models[1]: another entry is called 'net'"),
    ("eps: 0.02", "eps: 8", "line 7: threats[0].eps: --eps 8 allows any image"),
    ("eps: 0.02", "{eps: 0.02, norm: l3}", "line 7: threats[0].norm: unknown norm 'l3'"),
    ("eps: 0.02", "eps: 0.02\n  - 2/100", "line 8: threats[1]: linf 0.02 is listed already"),
    ("eps: 0.02", "{eps: 0.02, attacks: sieve, steps: 5}", "line 7: threats[0]: --steps has no effect on sieve"),
    ("eps: 0.02", 'eps: [","]', "line 7: threats[0].eps: it needs an eps"),
    ("steps=3]", "steps=3,\n  sive]", "line 9: attacks[1]: unknown attack 'sive'"),
    ("{floor: 1%}", "{floor: 45}", "line 9: gates[0].floor: the share 45 is ambiguous"),
    ("{floor: 1%}", "{baseline: b.json, tolerance: 1}", "gates[0].tolerance: the tolerance 1 is ambiguous"),
    ("{floor: 1%}", "{baseline: b.json, tolerance: 0.5}", "where 0.5% is 0.5 points"),
    ("{floor: 1%}", "{baseline: b.json, tolerance: 100%}", "could never fail"),
    ("{floor: 1%}", "{floor: 1%, baseline: }", "line 9: gates[0].baseline: is empty"),
    ("data:", "    weights:\ndata:", "line 4: models[0].weights: is empty"),
    ("dataset: data.npz", 'dataset: ""', "line 5: data.dataset: is empty"),
    ("  dataset: data.npz", "  -", "line 5: data[0]: is empty"),
    ("{floor: 1%}", "{flor: 1%}", "line 9: gates[0].flor: unknown key 'flor': did you mean 'floor'?"),
    ("{floor: 1%}", "{model: net}", "line 9: gates[0]: a gate has either a floor or a baseline"),
    ("{floor: 1%}", "{floor: 1%, alpha: 0.1}", "alpha is for a gate with a baseline"),
    ("{floor: 1%}", "{floor: 1%, model: nett}", "gates[0].model: unknown model in this suite 'nett'"),
    ("{floor: 1%}", "{floor: 1%, eps: 0.03}", "gates[0].eps: no threat model"),
    ("{floor: 1%}", "{floor: 1%, model: []}", "gates[0].model: "),
    ("{floor: 1%}", "{baseline: gone.json}", "gone.json does not exist"),
    ("{floor: 1%}", "{baseline: nets.py}", "is not robench's JSON"),
    ("[{floor: 1%}]", "", "line 9: gates: is empty"),
    ("threats:\n  - eps: 0.02\n", "", "'threats' is missing"),
    ("models:", "format: 2\ntrain: []\nmodels:", "line 1: format: this release reads format 1, not 2"),
]


@pytest.mark.parametrize(("right", "wrong", "message"), MISTAKES)
def test_a_mistake_is_named_before_any_work(cli, no_work, right, wrong, message):
    no_work()
    np.savez("empty.npz", x=np.zeros((0, 4, 4, 1)), y=np.zeros(0))
    ran = cli("run", suite(head=f"{HEAD}gates: [{{floor: 1%}}]\n".replace(right, wrong)), *REPORTS)
    assert (ran.status, ran.out, ran.err.count("error: ")) == (2, "", 1) and message in ran.err
    assert message in junit().find(".//error").get("message")


def test_a_dry_run_attacks_nothing_and_passes_nothing(cli, no_work):
    no_work()
    assert cli("run", suite("{floor: 1%}"), "--dry-run", *REPORTS).status == 0
    assert junit().get("errors") == "1" and not robench.run("suite.yaml", dry_run=True).passed


def test_no_earlier_pass_outlives_the_start_of_a_run(cli, monkeypatch):
    assert cli("run", suite("{floor: 1%}"), *REPORTS).status == 0 and junit().get("errors") == "0"

    def crash(*_):
        # What a SIGKILL would leave.
        assert junit().get("errors") == "1" and "did not finish" in Path("summary.md").read_text()
        raise RuntimeError("the device fell off the bus")

    monkeypatch.setattr(Chunk, "run", crash)
    assert cli("run", "suite.yaml", *REPORTS).status == 4
    assert "fell off the bus" in junit().find(".//error").get("message")


def test_a_suite_resumes_as_a_whole_and_a_finished_one_is_measured_again(cli, monkeypatch):
    command = ["run", suite("{floor: 1%}", HEAD.replace("eps: 0.02", "0.02\n  - 0.03")), "--format", "json", *REPORTS]
    chunks, run_chunk = [], Chunk.run

    def counting(*arguments):
        if not arguments[0].threats[0].eps:  # kept work is only being checked
            return run_chunk(*arguments)
        chunks.append(arguments)
        if len(chunks) == 5:
            signal.raise_signal(signal.SIGTERM)
        return run_chunk(*arguments)

    monkeypatch.setattr(Chunk, "run", counting)
    assert cli(*command).status == 143 and junit().get("errors") == "1"
    resumed = cli(*command)
    assert len(chunks) == 5 + 2 and not list(Path().glob(A_CHUNK_IS_KEPT))
    assert without(cli(*command).rows) == without(resumed.rows) and len(chunks) == 7 + 6


def test_names_stay_text_in_reports(cli):
    head = HEAD.replace("name: net", r'name: "<b>&|\x01]]>"') + 'name: "[x](y)"\n'
    assert cli("run", suite("{floor: 1%}", head), *REPORTS).status == 0
    assert junit().find(".//testcase").get("classname") == r"[x](y).<b>&|\x01]]>"
    text = Path("summary.md").read_text(encoding="utf-8")
    assert r"\<b\>\&\|" in text and text.startswith(r"## \[x\](y)")


def test_a_report_never_overwrites_the_suite(cli):
    assert cli("run", suite("{floor: 1%}"), "--summary", "suite.yaml").status == 2
    assert Path("suite.yaml").read_text().startswith("models:")


def documented(language):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_documented_suites_are_valid():
    Path("best.pth").touch()
    Path("held-out.npz").touch()
    for text in documented("yaml")[:2]:
        assert SuitePlan(suite(head=text), updating_baselines=True).suite.gates


def test_the_documented_workflow_and_test_work(cli, tmp_path):
    steps = yaml.safe_load(documented("yaml")[-1])["jobs"]["gates"]["steps"]
    (command,) = (step["run"].split()[1:] for step in steps if step.get("run", "").startswith("robench"))
    example = {"__file__": str(tmp_path / "test_robustness.py")}
    exec(documented("python")[0], example)

    suite("{floor: 1%}")
    assert cli(*command).status == 0 and all(Path(name).exists() for name in steps[-1]["with"]["path"].split())
    example["test_robustness"]()
    suite("{floor: 99%}")
    assert cli(*command).status == 1
    with pytest.raises(AssertionError, match=r"Gate failed: net on data\.npz"):
        example["test_robustness"]()


@pytest.mark.parametrize("option", ["--output", "--junit", "--summary"])
def test_no_report_replaces_a_file_that_the_suite_names(cli, option):
    path = suite("{baseline: baseline.json}")
    Path("baseline.json").write_text("the stored baseline")
    ran = cli("run", path, option, "baseline.json")
    assert ran.status == 2 and "would overwrite baseline.json" in ran.err
    assert Path("baseline.json").read_text() == "the stored baseline"
