"""Fetches and checks files. A named data set's have the addresses and checksums that torchvision keeps."""

import shutil
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gdown
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import check_md5, extract_archive

from robench import __version__, progress
from robench.data.published import GOOGLE_DRIVE
from robench.errors import InputError, blaming, first_line
from robench.files import check_writable, replacing

TIMEOUT_SECONDS = 8
RETRIES = 4


class Download(NamedTuple):
    url: str
    md5: str
    folder: str = ""
    """Under the data root."""


def official_files(name: str, part: str) -> list[Download]:
    if name in ("cifar10", "cifar100"):
        cifar = getattr(datasets, name.upper())
        return [Download(cifar.url, cifar.tgz_md5)]
    if name == "svhn":
        url, _, md5 = datasets.SVHN.split_list[part]
        return [Download(url, md5)]
    if name == "mnist":
        mirror = next(url for url in datasets.MNIST.mirrors if url.startswith("https"))
        return [Download(mirror + file, md5, "MNIST/raw") for file, md5 in datasets.MNIST.resources]
    if name == "imagenette":
        return [Download(*datasets.Imagenette._ARCHIVES["320px"])]
    flowers = datasets.Flowers102
    return [
        Download(flowers._download_url_prefix + file, md5, "flowers-102") for file, md5 in flowers._file_dict.values()
    ]


def download(name: str, part: str, root: Path) -> None:
    """Only whole, checked files ever appear under `root`. An archive that the user put there is used."""
    with FileLock(check_writable(root / f".{name}.lock")):
        for url, md5, folder in official_files(name, part):
            target = root / folder / url.rpartition("/")[2]
            if not target.exists():
                by_hand = f"save {url} in {target.parent}, or point --data-root at a copy"
                fetch(name, url, target, partial(_checksum_fault, md5), by_hand)
            if target.name.endswith((".tgz", ".tar.gz")):
                _unpack(target, md5)


def fetch(name: str, url: str, target: Path, fault: Callable[[Path], str | None], by_hand: str) -> None:
    """The download becomes `target` only if `fault` finds none. `by_hand` says what the user can do instead."""
    unchecked = target.with_name(f".{target.name}.download") / target.name
    try:
        _transfer(url, unchecked)
        if not (found := fault(unchecked)):
            # A copy, since gdown's file is private to its owner and a data root may be shared.
            with replacing(target) as scratch:
                shutil.copyfile(unchecked, scratch)
    except (OSError, gdown.DownloadError) as error:
        cause = _cause(error)
        raise InputError(f"{name} is not here and cannot be downloaded ({cause}): try again, or {by_hand}") from error
    shutil.rmtree(unchecked.parent)
    if found:
        raise InputError(f"the download of {name} {found}: {by_hand}")


def _checksum_fault(md5: str, file: Path) -> str | None:
    return None if check_md5(file, md5) else "has the wrong checksum"


def _cause(error: Exception) -> str:
    """gdown quotes Google Drive's refusal, such as an exceeded quota, in its second paragraph."""
    paragraphs = str(error).split("\n\n")
    if isinstance(error, gdown.exceptions.FileURLRetrievalError) and len(paragraphs) > 1:
        return f"Google Drive: {textwrap.shorten(paragraphs[1], 120, placeholder='...')}"
    return first_line(error)


def _transfer(url: str, file: Path) -> None:
    """What arrives stays in the folder of `file`, where a later run resumes from it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    shown = 0.0

    def report(received: int, total: int | None) -> None:
        nonlocal shown
        fraction = received / total if total else 0
        advance(fraction - shown)
        shown = fraction

    with progress.task(f"Downloading {file.name}", 1) as advance:
        try:
            gdown.download(
                url,
                str(file),
                quiet=True,
                use_cookies=False,
                # For Google Drive, gdown's default is what it is tested with.
                user_agent=None if url.startswith(GOOGLE_DRIVE) else f"robench/{__version__}",
                resume=True,
                retries=RETRIES,
                timeout=TIMEOUT_SECONDS,
                progress=report,
            )
        except gdown.DownloadError as error:
            if "byte range" not in str(error):
                raise
            shutil.rmtree(file.parent)  # those bytes would fail every later run too
            raise ConnectionError("the transfer broke off, and the server cannot resume it") from error


def _unpack(archive: Path, md5: str) -> None:
    if not check_md5(archive, md5):
        raise InputError(f"{archive} has the wrong checksum: delete it, and it is downloaded again")
    with blaming(f"cannot unpack {archive}"), tempfile.TemporaryDirectory(dir=archive.parent, prefix=".") as scratch:
        extract_archive(archive, scratch)
        for folder in Path(scratch).iterdir():
            if not (target := archive.parent / folder.name).exists():
                folder.rename(target)
                continue
            for file in folder.iterdir():
                if not (target / file.name).exists():
                    file.rename(target / file.name)
