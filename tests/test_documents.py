import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from robench.documents import MAX_BYTES, Document, anywhere, check_json_limits, parse_document, to_yaml
from robench.errors import InputError
from robench.training.recipe import load_recipe


class Gate(Document):
    floor: float
    strict: bool = False


class Suite(Document):
    name: str
    gates: list[Gate] | None = None


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
        return parse_document(tmp_path / "s.yaml").validate(Suite)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(read, encoding):
    suite = read("---\r\nname: café\r\ngates:\r\n  - floor: 1e-3\r\n    strict: Yes\r\n", encoding)
    assert suite == Suite(name="café", gates=[Gate(floor=0.001, strict=True)])


@pytest.mark.parametrize("name", ["no", "010", "1.10", "12:30", "2024-01-02", "7", "1e3"])
def test_text_stays_as_it_was_typed(read, name):
    assert read(f"name: {name}").name == name


def test_aliases_and_merges(read):
    suite = read("name: a\ngates:\n- &first {floor: 0.5, strict: true}\n- {<<: *first, floor: 0.7}\n- *first")
    assert [(gate.floor, gate.strict) for gate in suite.gates] == [(0.5, True), (0.7, True), (0.5, True)]


@given(st.text(max_size=12) | st.sampled_from(["nULL", "tRUE", "~", "", "<<"]))
@example(name="a\x85b")
def test_what_is_written_reads_back(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("yaml") / "s.yaml"
    path.write_text(to_yaml({"name": name}), encoding="utf-8")
    assert parse_document(path, anywhere).validate(Suite).name == name


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name: a\ngates:\n- floor: 1\n- flor: 1\n",
            r"line 4: gates\[1\].flor: unknown key 'flor': did you mean 'floor'",
        ),
        ("name: a\ngates:\n- floor: high\n", r"line 3: gates\[0\].floor: should be a valid number.*'high'"),
        ("name: a\ngates:\n- floor: nan\n", "line 3.*finite"),
        ("name: a\ngates:\n- strict: true\n", r"line 3: gates\[0\]: 'floor' is missing"),
        ("name: a\n\nname: b\n", "line 3: 'name' is already set on line 1"),
        ("name: a\n\tgates: []\n", "line 2: not valid YAML"),
        ("name: !!python/name:print\n", "tags"),
        ("name: &a [*a]\n", "no anchor"),
        ("", "one mapping"),
        ("name: a\n---\nname: b\n", "one mapping"),
        ("name: \0", "not UTF-8 text"),
        pytest.param(BOMB, "limit of 200,000 values", id="bomb"),
        pytest.param("name: " + "[" * 200 + "]" * 200, "nested deeper", id="deep"),
        pytest.param("a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, "nested", id="deep alias"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50}]", "4 MB, with aliases", id="long alias"),
        pytest.param(f"a: &a {{{'x' * 1000}: 1}}\nb: [{'*a, ' * 5000}]", "4 MB, with aliases", id="long key"),
        pytest.param("name: " + "1," * 200_000, "limit of 200,000 values", id="commas"),
        ("name: a\ngates:\n", "line 2: gates: is empty"),
        pytest.param("#" * (MAX_BYTES + 1), "larger than", id="large"),
    ],
)
def test_mistakes_give_key_and_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("line", ["base:", "base: null", 'base: ""', "base:  # trades", "step_size:"])
def test_a_blank_key_of_a_recipe_is_refused(tmp_path, line):
    (tmp_path / "mine.yaml").write_text(f"epochs: 3\n{line}\n")
    with pytest.raises(InputError, match=r"line 2: \w+: is empty"):
        load_recipe(tmp_path / "mine.yaml")


def test_null_undoes_a_setting_of_the_base(tmp_path):
    (tmp_path / "first.yaml").write_text("method: trades\nstep_size: 1/255\n")
    (tmp_path / "mine.yaml").write_text("base: first.yaml\nstep_size: null\n")
    recipe = load_recipe(tmp_path / "mine.yaml")
    assert (recipe.method, recipe.step_size) == ("trades", None)


def test_json_has_limits_too(tmp_path):
    path = tmp_path / "given.json"
    path.write_text('{"name": "\\"' + "[" * 100 + '", "rows": ' + "[" * 31 + "]" * 31 + "}")
    check_json_limits(path)
    with pytest.raises(InputError, match="larger than"):
        check_json_limits(path, 100)
    path.write_text("[" * 33 + "]" * 33)
    with pytest.raises(InputError, match="nested deeper than the limit of 32"):
        check_json_limits(path)
