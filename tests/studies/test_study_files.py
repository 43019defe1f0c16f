"""What a study file means. Nothing here trains."""

import pytest

from robench.errors import InputError
from robench.studies.departures import departures
from robench.studies.location import BUILT_IN
from robench.studies.plan import StudyPlan

STUDY = """\
training: {arch: small-cnn, epochs: 4}
models:
  plain:
  smooth: {fsr: 0.01, seeds: [1, 2]}
measures:
  Clean: {read: attack.clean_accuracy}
  PGD: {eps: [2/255, 4/255], steps: 5}
tables:
  Table 1:
    dataset: digits
    measures: [Clean, PGD]
    paper: {plain: [90, 80%, 70±1.5], smooth: [~, 81, 72]}
  Table 10: {dataset: digits, models: plain, measures: Clean}
sizes:
  small: {training: {epochs: 1}, samples: 20}
"""


def planned(tmp_path, text=STUDY, *arguments):
    (tmp_path / "study.yaml").write_text(text, encoding="utf-8")
    return StudyPlan(tmp_path / "study.yaml", *arguments)


@pytest.mark.parametrize(
    ("name", "tables", "figures"), [("sf-cnn", range(1, 9), [2, 3, 4, 5, 6, 8]), ("fsr", range(1, 13), [2, 4, 5, 9])]
)
def test_built_in_studies_cover_their_papers(name, tables, figures):
    for wanted in [*(f"table-{n}" for n in tables), *(f"Figure {n}" for n in figures)]:
        assert StudyPlan(BUILT_IN[name], "paper", [wanted]).models
    paper = StudyPlan(BUILT_IN[name])
    assert list(paper.file.sizes) == ["paper", "reduced", "smoke"]
    assert departures(StudyPlan(BUILT_IN[name], "paper"), paper) == []
    assert StudyPlan(BUILT_IN[name], "reduced").datasets.keys() == {"cifar10"}
    assert StudyPlan(BUILT_IN[name], "smoke").datasets.keys() == {"digits"}


def test_the_paper_size_has_the_papers_settings():
    plan = StudyPlan(BUILT_IN["fsr"], "paper")
    seeds, trades = plan.seeds_of("at+fsr", "svhn"), plan.seeds_of("trades", "cifar10")[0].recipe
    recipe = seeds[0].recipe
    assert (len(seeds), recipe.epochs, recipe.fsr, recipe.step_in_eps) == (5, 200, 0.01, 1 / 8)
    assert (trades.epochs, trades.trades_beta, trades.step_in_eps) == (120, 4, 1 / 4)
    assert plan.seeds_of("substitute", "svhn")[0] not in plan.seeds_of("at", "svhn")


def test_a_size_overrides_the_file_and_says_so(tmp_path):
    paper, small = planned(tmp_path), planned(tmp_path, STUDY, "Small")
    assert [(one.recipe.epochs, one.recipe.fsr, one.seed) for one in small.models] == [
        (1, 0, 0),
        (1, 0.01, 1),
        (1, 0.01, 2),
    ]
    assert [tuple(dict(one).values()) for one in departures(small, paper)] == [
        ("epochs", "4", "1", "every model"),
        ("test images", "all", "20", "every measure"),
    ]


def test_what_two_tables_share_is_measured_once(tmp_path):
    # Three models: clean, and PGD and sieve at two radii.
    assert len(planned(tmp_path).measurements) == 3 * 5


def test_only_tells_table_1_from_table_10(tmp_path):
    assert [one.name for one in planned(tmp_path, STUDY, None, ["table-1"]).sections] == ["Table 1"]


def test_a_papers_values_are_in_percent(tmp_path):
    paper = planned(tmp_path).file.tables["Table 1"].paper
    assert paper == {"plain": [(0.9, None), (0.8, None), (0.7, 0.015)], "smooth": [None, (0.81, None), (0.72, None)]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fsr: 0.01", "fsrr: 0.01", r"line 4: models.smooth: .*did you mean 'fsr'"),
        ("{epochs: 1}", "{epochs: 0}", r"line 15: sizes.small.training: epochs"),
        ("small-cnn", "smal-cnn", r"line 1: training: .*did you mean 'small-cnn'"),
        ("fsr: 0.01", "recipe: ", "line 4: models.smooth.recipe: is empty"),
        ("fsr: 0.01", "recipe: null", "line 4: models.smooth.recipe: is empty"),
        ("fsr: 0.01", "base: trades", "line 4: models.smooth: base is for recipe files"),
        ("steps: 5", "source: ", "line 7: measures.PGD.source: is empty"),
        ("samples: 20", "models: ", "line 15: sizes.small.models: is empty"),
        ("[90, 80%, 70±1.5], smooth: [~, 81, 72]", "[0.9, 0.8, 0.7]", "0.9 is ambiguous: write 90% or 0.9%"),
        ("[1, 2]", "3", r"line 4: models.smooth.seeds: should be a valid list"),
        ("[1, 2]", "[1, 1]", "a seed is listed twice"),
        ("[Clean, PGD]", "[Clean, PDG]", r"line 11: .*unknown measure 'PDG'"),
        ("smooth: [~", "smoth: [~", r"unknown model 'smoth'"),
        ("[~, 81, 72]", "[81, 72]", r"line 12: .*needs 3 values, .* not 2"),
        ("[~, 81, 72]", "[~, 810, 72]", "from 0 to 100"),
        ("2/255, 4/255", "2, 4", r"line 7: measures.PGD: .*2/255"),
        ("eps: [2/255, 4/255], ", "", "it needs an eps"),
        ("steps: 5", "attack: pdg", "unknown attack 'pdg'"),
        ("steps: 5", "step_size: [0.1, 0.2, 0.3]", "one for each eps"),
        ("steps: 5", "source: other", "unknown model 'other'"),
        ("steps: 5", "source: plain, attack: sieve", "line 7: measures.PGD: .*sieve"),
        ("attack.clean_accuracy", "attack.clean_acuracy", "did you mean 'attack.clean_accuracy'"),
        ("samples: 20", "skip: Tabel 1", "did you mean 'Table 1'"),
        ("fsr: 0.01, seeds", "model: small-cnn, seeds", "used as it is, so it takes no seeds"),
        ("clean_accuracy}", "clean_accuracy, eps: 0.1}", "takes no eps"),
        ("steps: 5", "read: detect.tpr, samples: 19", "at least 20 samples"),
        ("[Clean, PGD]", "[Clean, Clean]", "listed twice"),
        ("models: plain, ", "", "it needs models"),
        ("[1, 2]", str(list(range(7000))), "limit of 20,000 measurements"),
        ("training: {arch", "format: 2\ntraining: {arch", "upgrade robench"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_its_line_and_cause(tmp_path, old, new, message):
    assert old in STUDY
    with pytest.raises(InputError, match=message):
        planned(tmp_path, STUDY.replace(old, new), "small")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fsr"], "choose a --size of fsr: paper, reduced, smoke"),
        (["fsr", "--size", "smok"], "did you mean 'smoke'"),
        (["fsr", "--size", "smoke", "--only", "table-13"], "unknown table or figure"),
        (["fsr", "--size", "smoke", "--update-baselines"], "no gates or baselines"),
        (["fsr", "--size", "smoke", "--junit", "gates.xml"], "no gates"),
        (["sfcnn", "--size", "smoke"], "did you mean 'sf-cnn'"),
        (["gates.yaml", "--size", "smoke"], "--size is for studies"),
        (["gates.yaml", "--report", "pages"], "--report is for studies"),
        (["absent-data.yaml", "--size", "small"], "line 10: tables.Table 1.dataset: the data set"),
    ],
)
def test_bad_usage_trains_nothing(cli, home, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gates.yaml").write_text("models: small-cnn\nthreats: 2/255\n")
    (tmp_path / "absent-data.yaml").write_text(STUDY.replace("digits", "mine.npz"), encoding="utf-8")
    ran = cli("run", *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err
    assert not (home / "training").exists()


def test_a_papers_value_stays_with_its_own_radius(tmp_path):
    text = STUDY.replace("samples: 20", "measures: {PGD: {eps: [4/255, 5/255, 6/255]}}")
    table = planned(tmp_path, text, "small").sections[0]
    assert [row.paper for row in table.rows if row.model == "plain"] == [(0.9, None), (0.7, 0.015), None, None]


def test_the_file_as_written_is_the_size_paper(tmp_path):
    text = STUDY.replace("{epochs: 1}", "{seeds: [3]}") + "figures:\nnotes: One sentence, with a comma.\n"
    paper = planned(tmp_path, text, "paper")
    assert paper.file.notes == ["One sentence, with a comma."]
    assert [(one.paper, one.here) for one in departures(planned(tmp_path, text, "small"), paper)][:2] == [
        ("0", "3"),
        ("1, 2", "3"),
    ]
