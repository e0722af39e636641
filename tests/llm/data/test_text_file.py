import pytest

from tljax.llm.data.text_file import read_text

TEXT = "naïve 日本\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("raw", "message"),
    [(b"ok\ncaf\xe9", ":2: this is not UTF-8"), (bytes(8), "binary"), (b"stray\0 zero.", "binary")],
)
def test_other_bytes_are_refused(tmp_path, raw, message):
    (tmp_path / "text").write_bytes(raw)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")
