"""Reads the examples out of a Markdown page. A fenced block's language says what the tests do with it.

sh        Each command is run: robench, or `python FILE` or `pytest FILE` on a file that the page has written.
console   The same for lines that start with `$ `. The other lines are output.
python    Is run, in one namespace a page.
text      Is output of the block before it.
any       With a first line such as `# suite.yaml`, is written to that file, which a later example must name.

Output is compared without its figures, and of a table's rows only the first cell counts. Comments directly above a
block, which a reader does not see, change this:

<!-- not run: REASON -->              Its robench commands are still parsed, and its Python or YAML must be well formed.
<!-- only robench is run: REASON -->  Other programs are skipped.
<!-- run with: --samples 20 -->       Is added to each robench command, to keep the tests short.
<!-- exit status: 2 -->               Is expected of the last command in place of 0.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

DECLARATIONS = ("not run", "only robench is run", "run with", "exit status")


@dataclass
class Block:
    where: str
    language: str
    text: str
    declared: dict[str, str]

    @property
    def file_name(self):
        named = re.match(r"# ([\w./-]+\.\w+)\n", self.text)
        return named and named[1]

    def commands(self):
        """The words of each."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        elif self.language != "sh":
            lines = re.findall(r"\brun: (robench .*)", self.text)  # the steps of a CI workflow
        return [words for line in lines for part in re.split(r"&&|;", line) if (words := shlex.split(part, True))]

    def output(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in ("console", "text") else []
        return "\n".join(line for line in lines if not line.startswith("$ "))


class Page:
    def __init__(self, path):
        self.path = path
        self.tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))

    def blocks(self):
        declared = {}
        for token in self.tokens:
            where = f"{self.path.name}, line {token.map and token.map[0] + 1}"
            if token.type in ("fence", "code_block"):
                yield Block(where, token.info.strip(), token.content, declared)
            if token.type != "html_block":
                declared = {}
                continue
            for key, value in re.findall(r"<!--\s*([^:>]+):\s*(.*?)\s*-->", token.content, re.DOTALL):
                assert key in DECLARATIONS and value, f"{where}: declare one of {DECLARATIONS}, and what or why"
                declared[key] = value

    def _inline(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    def code_spans(self):
        return [span.content for span in self._inline("code_inline")]

    def links(self):
        """The file and the anchor of each that stays within the repository."""
        targets = [link.attrGet("href") or link.attrGet("src") for link in self._inline("link_open", "image")]
        parts = [target.partition("#") for target in targets if "://" not in target]
        return [((self.path.parent / file).resolve() if file else self.path, anchor) for file, _, anchor in parts]

    def anchors(self):
        titles = [self.tokens[at + 1].content for at, token in enumerate(self.tokens) if token.type == "heading_open"]
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def robench_arguments(words):
    """None for another program."""
    if Path(words[0]).name == "robench":
        return words[1:]
    launched = [at + 2 for at in range(len(words)) if words[at : at + 2] == ["-m", "robench"]]
    return words[launched[0] :] if launched else None


def shape(output):
    """Its lines as they would be on any processor."""
    lines, in_table = set(), False
    for line in filter(None, map(str.strip, output.splitlines())):
        cells = re.split(r" {2,}", line)
        in_table = not line.strip("- ") or (in_table and len(cells) > 1)
        if line.strip("- "):
            lines.add(re.sub(r"\[[0-9a-f]{6}\]|\d+([.,]\d+)*(e-?\d+)?", "#", cells[0] if in_table else " ".join(cells)))
    return lines
