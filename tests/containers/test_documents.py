"""JSON and YAML, as editors save them and past the limits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightferry import DamagedError
from weightferry.containers.documents import json_bytes, read_json, read_yaml, yaml_bytes
from weightferry.storage import locate

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=9), inner, max_size=3)
    ),
    max_leaves=8,
)
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@settings(max_examples=30)
@given(VALUES)
def test_what_is_written_is_read_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "document"
    for write, read in ((json_bytes, read_json), (yaml_bytes, read_yaml)):
        path.write_bytes(write({"key": value}))
        assert read(locate(path)) == {"key": value}


@pytest.mark.parametrize("read", [read_json, read_yaml])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(tmp_path, read, encoding):
    (tmp_path / "a").write_text('{\n  "name": "é"\n}\n', encoding, newline="\r\n")
    assert read(locate(tmp_path / "a")) == {"name": "é"}


REFUSED = {
    "deep JSON": (read_json, '{"a":' * 70 + "1" + "}" * 70, "nests deeper"),
    "bottomless JSON": (read_json, "[" * 1_000_000, "nests deeper"),
    "large JSON": (read_json, " " * (5 << 20), "past the limit"),
    "cut JSON": (read_json, '{"a": 1,', "line 1 column"),
    "JSON list": (read_json, "[]", "mapping"),
    "deep YAML": (read_yaml, "a: " + "[" * 70 + "]" * 70, "nests deeper"),
    "bottomless YAML": (read_yaml, "a: " + "[" * 1_000_000, "nest"),
    "aliases that multiply": (read_yaml, LAUGHS, "200,000 values"),
    "alias of itself": (read_yaml, "a: &a [*a]", "nests deeper"),
    "call": (read_yaml, "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    "false tag": (read_yaml, "a: !!bool maybe", "not valid YAML"),
    "empty YAML": (read_yaml, "", "mapping"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_document_is_refused_by_name(tmp_path, case):
    read, text, complaint = REFUSED[case]
    (tmp_path / "settings").write_text(text)
    with pytest.raises(DamagedError, match=f"settings: .*{complaint}"):
        read(locate(tmp_path / "settings"))
