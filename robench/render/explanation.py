"""The results of `explain` as a table and a grid of images."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from robench.quantities import format_eps
from robench.render.labels import attack_text, caveats, eps_text, first_synonym, magnification, norm_name
from robench.render.plots import Axes, Figure, literal, new_figure, wrapped
from robench.render.table import Cell, Columns, Table, from_columns, grouped
from robench.results.analysis import Explanation

TILE = 128
"""Pixels along a tile's longer side."""
GAP, LINE = 0.06, 0.12
"""In inches. A tile is one inch wide."""
CAPTION_WIDTH = 18
BLOCKS_ACROSS = 2


def _title(results: Sequence[Explanation]) -> str:
    first = results[0]
    white_box = all(row.source == row.model for row in results)
    attack = f"{attack_text(first)}, {norm_name(first.norm)}, {'white-box' if white_box else f'from {first.source}'}"
    return f"Grad-CAM on {first.dataset}, {attack}"


def _image_name(row: Explanation) -> str:
    return row.file or f"Image {row.image if row.index is None else row.index}"


def explanation_tables(results: Sequence[Explanation]) -> list[Table]:
    columns: Columns[Explanation] = {
        "Image": lambda row: row.file or str(row.image if row.index is None else row.index),
        "Label": lambda row: first_synonym(row.label),
        "Model": lambda row: row.model,
        "ε": eps_text,
        "Prediction": lambda row: Cell(first_synonym(row.prediction), "green" if row.correct else "red"),
        "Confidence": lambda row: f"{row.confidence:.0%}",
        "Map similarity": lambda row: "" if row.cam_similarity is None else f"{row.cam_similarity:.2f}",
    }
    layers = ", ".join(dict.fromkeys(f"{row.layer} in {row.model}" for row in results))
    notes = [
        f"The layer of the maps: {layers}.",
        "Map similarity is the cosine similarity to the clean image's map, and is blank if either is all zero.",
        *caveats(results),
    ]
    return [from_columns(_title(results), results, columns, notes, text=["Label", "Model", "Prediction"])]


def picture_grid(results: Sequence[Explanation]) -> Figure:
    """A block for each image, in which ε grows to the right."""
    blocks = list(grouped(results, lambda row: row.image).values())
    across = min(len(blocks), BLOCKS_ACROSS if len(blocks) <= 8 else 2 * BLOCKS_ACROSS)
    down = -(-len(blocks) // across)
    columns, lines = len({row.eps for row in results}), len(_lines(blocks[0]))
    first = tile("picture", results[0])
    aspect = min(first.shape[0] / first.shape[1], 1.5)
    caption = 0.1 + LINE * max(wrapped(_caption("cam", row)[0], CAPTION_WIDTH).count("\n") + 1 for row in results)
    width, height = columns * (1 + GAP) + 1.3, lines * (aspect + caption) + 0.6
    figure = new_figure(max(across * width, 6), down * height + 0.3)
    figure.suptitle(literal(_title(results)), fontsize=10)
    for place, block in enumerate(blocks, 1):
        _draw_block(figure.add_subplot(down, across, place), block, aspect, caption)
    return figure


def _lines(block: list[Explanation]) -> list[tuple[str, list[Explanation]]]:
    """What each line of tiles shows. Models that were shown the same examples share their first two lines."""
    lines, sources = [], set()
    for rows in grouped(block, lambda row: row.model).values():
        if rows[0].source not in sources:
            lines += [("picture", rows), ("perturbation", rows)]
        sources.add(rows[0].source)
        lines.append(("cam", rows))
    return lines


def _draw_block(axes: Axes, block: list[Explanation], aspect: float, caption: float) -> None:
    """All tiles lie in one pair of axes, since laying out one for each would take longer than the attack."""
    lines = _lines(block)
    for line, (kind, rows) in enumerate(lines):
        for column, row in enumerate(rows):
            left, top = column * (1 + GAP), line * (aspect + caption) + caption
            axes.imshow(tile(kind, row), extent=(left, left + 1, top + aspect, top), interpolation="nearest")
            text, colour = _caption(kind, row)
            axes.text(
                left + 0.5, top - 0.03, wrapped(text, CAPTION_WIDTH), ha="center", va="bottom", fontsize=7, color=colour
            )
    names = {"picture": "image", "perturbation": "perturbation"}
    places = [line * (aspect + caption) + caption + aspect / 2 for line in range(len(lines))]
    axes.set_yticks(places, [wrapped(names.get(kind, rows[0].model), 22) for kind, rows in lines], fontsize=8)
    axes.set(xticks=[], xlim=(0, len(lines[0][1]) * (1 + GAP)), ylim=(len(lines) * (aspect + caption), 0))
    title = f"{_image_name(block[0])}: {first_synonym(block[0].label)}"
    axes.set_title(wrapped(title, 14 * len(lines[0][1]) + 10), fontsize=9)
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _caption(kind: str, row: Explanation) -> tuple[str, str]:
    if kind == "picture":
        return f"ε = {format_eps(row.eps)}" if row.eps else "clean", "black"
    if kind == "perturbation":
        distance = row.pixel_distance
        return f"±{distance:.3f}, {magnification(0.5 / distance)}" if distance else "none", "dimgray"
    return f"{first_synonym(row.prediction)} ({row.confidence:.0%})", "darkgreen" if row.correct else "firebrick"


def tile(kind: str, row: Explanation) -> np.ndarray:
    from matplotlib import colormaps

    picture = Image.open(io.BytesIO(base64.b64decode(row.perturbation if kind == "perturbation" else row.picture)))
    if kind != "cam":
        return np.asarray(picture.convert("RGB"))
    scale = max(1, TILE // max(picture.size))
    size = picture.width * scale, picture.height * scale
    cam = Image.fromarray(np.array(row.cam, np.float32)).resize(size, Image.Resampling.BILINEAR)
    grey = np.asarray(picture.convert("L").resize(size, Image.Resampling.NEAREST))[..., None] / 255
    return 0.5 * grey + 0.5 * colormaps["turbo"](np.asarray(cam))[..., :3]
