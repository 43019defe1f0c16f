import base64
import html
import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from long_runs import project  # noqa: F401
from PIL import Image
from victims import linear, wrapped

import robench
from robench.render.curves import robustness_curves
from robench.render.leaderboard import ranking_plots


def pictures(page, role):
    found = re.findall(rf'<img alt="{role}"[^>]* src="data:image/\w+;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


@pytest.fixture(scope="module")
def run():
    model, (x, _) = linear()
    x = (x * 255).round() / 255
    data = x, model(x).argmax(1)
    options = {"dataset": data, "store": False, "attack": "fgsm,pgd:steps=3", "name": "<script>alert(1)</script>"}
    return model, data, robench.attack(model, eps="4/255,8/255", **options)


def test_the_page_stands_alone_and_says_what_was_found(run):
    page, worst = robench.format_results(run[2], "html"), run[2][-1]
    assert not re.search(r'(src|href)="(?!data:|#)', page) and "<script>alert" not in page
    assert f"{worst.robust_accuracy:.1%} (95% interval" in page and "Only weak attacks ran" in page
    assert re.findall(r"<h2[^>]*>(.*?)</h2>", page) == [
        *("Results", "By class", "Examples", "Checks", "What was tested", "Repeat it")
    ]


def test_the_gallery_shows_real_examples_with_both_predictions(run):
    model, (x, y), results = run
    page = robench.format_results(results, "html")
    rows = [int(row) for row in re.findall(r"<figcaption>Image (\d+)", page)]
    clean, attacked = (np.stack(pictures(page, role)).astype(int) for role in ("clean", "adversarial"))
    assert len(rows) == 6 and (clean == (x[rows] * 255).round().permute(0, 2, 3, 1).numpy()).all()
    assert np.abs(attacked - clean).max() == 4
    predicted = model(torch.from_numpy(attacked / 255).float().permute(0, 3, 1, 2)).argmax(1)
    assert (predicted != y[rows]).all()
    assert [int(name) for name in re.findall(r'<span class="wrong">(\d)', page)] == predicted.tolist()


def test_a_suspect_result_says_so_first_and_names_the_check(run):
    rounding = wrapped(run[0], before=lambda x: (x * 255).round() / 255)
    page = robench.format_results(robench.attack(rounding, dataset=run[1], eps=0.01, attack="fgsm"), "html")
    assert page.index("This result is suspect") < page.index("<nav")
    assert re.search(r"Gradient masking</td><td[^>]*>suspect</td><td[^>]*>The model rounds", page)


def test_the_command_on_the_page_repeats_the_run(cli, project):  # noqa: F811
    options = (
        "--model nets.py:Net,nets.py:louder --dataset data.npz --samples 30 --eps 0.0313725,1/255 --seed 3 --mean 0.01"
    )
    options += " --attack pgd --steps 2 --no-random-start --class-map 0=0,1=1,2=2,3=3 --name 'a, b' --name '$(c)'"
    first = cli("attack", *shlex.split(options), "--fail-under", "99%", "--output", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert first.status == 1 and "gates failed" in page and str(Path.cwd()) not in page
    (command,) = re.findall(r"<code>robench (.*)</code>", page)
    again = cli(*shlex.split(html.unescape(command)), "--format", "json")
    expected = cli("attack", *shlex.split(options), "--format", "json")
    assert again.status == 1 and [row["repeat"] for row in again.rows] == [row["repeat"] for row in expected.rows]


def test_a_page_of_many_large_images_stays_small():
    model, data = linear(classes=2, shape=(3, 240, 240), count=8)
    rows = robench.attack(model, dataset=data, eps=0.03, attack="fgsm", store=False)
    page = robench.format_results([rows[0].model_copy(update={"model": str(at)}) for at in range(6)], "html")
    assert len(pictures(page, "perturbation")) == 24 and len(page.encode()) < 4e6


@pytest.mark.parametrize(
    ("eps", "unit"), [([n / 255 for n in (0.25, 0.5, 1, 16)], "/255"), ([0.001, 0.002, 0.004, 0.1], "0.")]
)
def test_a_curve_keeps_the_units_and_gives_a_model_one_colour(run, eps, unit):
    rows = [row.model_copy(update={"eps": one, "model": name}) for name in "ab" for row in run[2][:4:2] for one in eps]
    figure = robustness_curves(rows)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    ticks = [tick.get_text() for tick in axes.get_xticklabels() if tick.get_position()[0] > 0]
    assert len(ticks) > 2 and all(unit in tick for tick in ticks)
    looks = [(line.get_color(), line.get_linestyle()) for line in axes.lines]
    assert looks == [("C0", "-"), ("C0", "--"), ("C1", "-"), ("C1", "--")]


def test_a_long_name_is_wrapped_whole(run):
    name = "models/" + "very-long-" * 9 + "name"
    rows = robench.attack(run[0], dataset=run[1], eps=0.01, attack="fgsm", name=name)
    legend = robustness_curves(rows).legends[0].get_texts()[0].get_text()
    label = ranking_plots(robench.leaderboard()).axes[0].get_yticklabels()[0].get_text()
    assert legend.replace("\n", "") == name and label.replace("\n", "").startswith(name)
