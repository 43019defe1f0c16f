"""Every example in the README and under docs/ is run as it is written. markdown_examples.py has the rules."""

import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from markdown_examples import Page, robench_arguments, shape
from readers_project import furnish
from tiny import shrink_zoo, tiny

from robench.cli import app
from robench.models.architectures import resnets
from robench.runtime.seeding import seeded

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
every_page = pytest.mark.parametrize("page", [*map(Page, PAGES)], ids=[path.name for path in PAGES])
TRAINED_IN_PYTHON = {"training.md": "small_cnn", "studies.md": "wideresnet"}
"""No `run with` can shorten that, so on these pages a tiny network stands in for the architecture."""


@pytest.fixture(scope="module", autouse=True)
def offline():
    def refuse(*arguments, **options):
        pytest.fail(f"an example tried to reach the network {arguments}: declare it `not run`")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("connect", "connect_ex", "sendto"):
            patch.setattr(socket.socket, name, refuse)
        patch.setattr(socket, "getaddrinfo", refuse)
        yield


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The reader's files, and the zoo entries that any page has trained. test_attack.py uses the README's real one."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "project").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBENCH_HOME", str(folder))
        shrink_zoo("small-cnn", "resnet18", "sf-resnet18", "tiny-cnn", "tiny-resnet", "tiny-resnet-at")
        furnish(folder / "project")
    return folder


@pytest.fixture
def reader(shared, home, tmp_path, monkeypatch, cli, capsys, short_recheck):
    project = shutil.copytree(shared / "project", tmp_path / "project")
    home.mkdir()
    (home / "zoo").symlink_to(shared / "zoo")
    monkeypatch.setenv("ROBENCH_DATA", str(project / "data"))
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    with seeded(0):
        yield Reader(cli, capsys)
    for file in project.glob("*.py"):
        sys.modules.pop(file.stem, None)


class Reader:
    """Follows a page from top to bottom."""

    def __init__(self, cli, capsys):
        self.cli, self.capsys = cli, capsys
        self.names = {}
        self.printed = ""

    def read(self, blocks):
        for at, block in enumerate(blocks):
            if "not run" in block.declared:
                check_without_running(block)
            elif block.file_name:
                used = any(block.file_name in later.text for later in blocks[at + 1 :])
                assert used, f"{block.where}: no later example uses {block.file_name}"
                Path(block.file_name).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file_name).write_text(block.text, encoding="utf-8")
            else:
                self.run(block)

    def run(self, block):
        if block.language == "python":
            exec(compile(block.text, block.where, "exec"), self.names)
            self.printed = "".join(self.capsys.readouterr())
        elif block.language in ("sh", "console"):
            commands = block.commands()
            statuses = [0] * (len(commands) - 1) + [int(block.declared.get("exit status", 0))]
            self.printed = "".join(self.command(block, *pair) for pair in zip(commands, statuses, strict=True))
        elif block.language != "text":
            pytest.fail(f"{block.where}: this block is neither run nor declared; see tests/markdown_examples.py")
        missing = shape(block.output()) - shape(self.printed)
        assert not missing, f"{block.where} shows {missing}, but the output is:\n{self.printed}"

    def command(self, block, words, status):
        """Returns what it printed."""
        program = Path(words[0]).name
        if program == "robench":
            arguments, redirected = split_redirection(words[1:])
            ran = self.cli(*arguments, *shlex.split(block.declared.get("run with", "")))
            assert ran.status == status, f"{block.where}: {shlex.join(words)}\n{ran.out}{ran.err}"
            if redirected:
                Path(redirected).write_text(ran.out, encoding="utf-8")
            return ran.out + ran.err
        if "only robench is run" in block.declared:
            return ""
        if program not in ("python", "pytest") or len(words) != 2:
            pytest.fail(f"{block.where}: {shlex.join(words)} is neither run nor declared")
        names = runpy.run_path(str(Path(words[1]).resolve()), run_name="__main__" if program == "python" else None)
        for test in [name for name in names if name.startswith("test_") and program == "pytest"]:
            names[test]()
        return "".join(self.capsys.readouterr())


def split_redirection(words):
    return (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)


def check_without_running(block):
    if block.language == "python":
        compile(block.text, block.where, "exec")
    elif block.language == "yaml":
        yaml.safe_load(block.text)
    for words in block.commands():
        for script in (word for word in words if word.startswith("benchmarks/")):
            assert (ROOT / script.partition(":")[0]).exists(), f"{block.where}: there is no {script}"
        if (arguments := robench_arguments(words)) is not None:
            command, rest = find_command(split_redirection(arguments)[0])
            command.make_context(command.name, [word for word in rest if word not in ("--help", "--version")])


def find_command(arguments):
    """The command of the real command line that they name, and the rest of them."""
    command = typer.main.get_command(app)
    while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
        assert arguments[0] in command.commands, f"robench has no command {arguments[0]}"
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def options_of(command):
    """With those of its subcommands."""
    own = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(["--help"], *map(options_of, getattr(command, "commands", {}).values()))


def stand_in(task, *, depth: int = 0, width: int = 0):
    return tiny(task)


@every_page
def test_the_examples_run(page, reader, monkeypatch):
    if architecture := TRAINED_IN_PYTHON.get(page.path.name):
        monkeypatch.setattr(resnets, architecture, stand_in)
    reader.read(list(page.blocks()))


@every_page
def test_the_commands_and_options_in_the_prose_exist(page):
    scripts = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "benchmarks").rglob("*.py"))
    anywhere = options_of(find_command([])[0]) | set(re.findall(r"--[a-z-]+", scripts))
    for span in page.code_spans():
        if span.startswith(("robench ", "--")):
            known = anywhere if span.startswith("--") else options_of(find_command(span.split()[1:])[0])
            assert set(re.findall(r"(?<!\S)--[a-z][a-z-]*", span)) <= known, span


@every_page
def test_the_links_lead_somewhere(page):
    assert not [file for file, _ in page.links() if not file.exists()]
    assert not [(file, anchor) for file, anchor in page.links() if anchor and anchor not in Page(file).anchors()]


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in Page(PAGES[0]).links()}


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```\nrobench --version\n```", "neither run nor declared"),
        ("```sh\npip install .\n```", "neither run nor declared"),
        ("```yaml\n# suite.yaml\nmodels: small-cnn\n```", "no later example uses"),
        ("```sh\nrobench recipes absent\n```", "unknown recipe"),
        ("```console\n$ robench models list\nModel  Colour\n-----  ------\n```", "Model Colour"),
        ("<!-- not run: -->\n```sh\npip install .\n```", "what or why"),
        ("<!-- not run: a GPU -->\n```sh\nrobench attack --eps 0.1 --gpu\n```", "--gpu"),
        ("```python\nimport socket\nsocket.getaddrinfo(None, 0)\n```", "tried to reach the network"),
    ],
)
def test_a_page_that_has_drifted_fails(reader, markdown, complaint):
    Path("page.md").write_text(markdown)
    with pytest.raises((Exception, pytest.fail.Exception), match=complaint):
        reader.read(list(Page(Path("page.md")).blocks()))


def test_progress_can_be_shown_straight_after_the_import():
    """In a fresh process, since here some other module has imported it already."""
    subprocess.run([sys.executable, "-c", "import robench; robench.progress.shown()"], check=True)
