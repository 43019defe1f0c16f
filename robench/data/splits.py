"""Fixed divisions of any data set into training, validation and test images."""

from robench.data.images import ImageSet, Parts
from robench.data.sampling import stratified_split
from robench.data.sources import own_part
from robench.errors import InputError, unknown_name

SCHEMES = ("official", "80/10/10")
SPLIT_PARTS = ("test", "validation", "train")
MAX_HELD_OUT = 1000


def divide(parts: Parts, scheme: str, part: str) -> ImageSet:
    """The three parts never share an image.

    `official` keeps the data set's own test part, and takes validation images out of training unless it has those too.
    `80/10/10` pools everything first. A data set with no test part of its own is divided 80/10/10 under either scheme.
    """
    if scheme not in SCHEMES:
        raise unknown_name("split", scheme, SCHEMES)
    if part not in SPLIT_PARTS:
        raise unknown_name("part", part, SPLIT_PARTS)
    if scheme == "80/10/10" or "all" in parts:
        return _split_off(own_part(parts, "all"), SPLIT_PARTS, part, None)
    if part == "test" or parts.keys() == set(SPLIT_PARTS):
        return own_part(parts, part)
    return _split_off(own_part(parts, "train"), SPLIT_PARTS[1:], part, MAX_HELD_OUT)


def _split_off(images: ImageSet, names: tuple[str, ...], wanted: str, at_most: int | None) -> ImageSet:
    """A tenth goes to each of `names` but the last, which gets the rest."""
    if len(images) < len(names):
        raise InputError(f"{images.name} has too few images ({len(images)}) to divide into {' and '.join(names)}")
    tenth = max(1, min(len(images) // 10, at_most or len(images)))
    return images.subset(stratified_split(images.labels, [tenth] * (len(names) - 1))[names.index(wanted)])
