import random
import tracemalloc

import pytest

from resnet.errors import UserError
from resnet.records.text import MAX_LINE, read_lines
from tests.data_support import picture

PLAIN = ["cat", "dog", "traffic light", "7 up", "sea_lion"]
WESTERN = ["café", "ÉTÉ", "Straße", "œuf", "“x”", "€", "Ærø", "niño", "à", "coração", "µm²", "Škoda", "a\xa0b"]
OTHER = ["кот", "猫", "上海", "🐱", "고양이", "قطة", "แมว", "Łódź", "γάτα"]
ROWS = [
    "{word}",
    "{number}\t{word}",
    "train/{word}/{number:06}.jpg {number}:1 7:0.5",
    '"{number}.png";"{word}";0;1;;',
    '{{"id": {number}, "name": "{word}"}},',
    "<name>{word}</name>",
    "{number},0,0,1,0,0,0,1,0,{word}",
]
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
FORMS = [("", name) for name in ("utf-8", "cp1252")] + [("\ufeff", name) for name in MARKED]


def corpus(mark, encoding, files=80):
    """Seeded label files, from one short line to several pieces, as (bytes, lines)."""
    draw = random.Random(mark + encoding)
    for size in [*draw.choices([1, 1, 2, 3, 10, 300], k=files), 20_000]:
        words = PLAIN + WESTERN + (OTHER if (mark or encoding == "utf-8") and draw.random() < 0.5 else [])
        words, row, end = draw.sample(words, draw.randint(1, 6)), draw.choice(ROWS), draw.choice(["\n", "\r\n", "\r"])
        lines = [row.format(word=draw.choice(words), number=number) for number in range(size)]
        yield (mark + end.join(lines) + end).encode(encoding), lines


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "labels.txt").write_bytes(content)
        return [line for _, line in read_lines(tmp_path / "labels.txt", encoding)]

    return read


@pytest.mark.parametrize(("mark", "encoding"), FORMS)
def test_label_files_read_as_they_were_written(read, mark, encoding, caplog):
    for content, lines in corpus(mark, encoding):
        assert read(content) == lines
    assert ("reading it as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_must_be_named(read, encoding):
    lines = [f"{number}.jpg {word}" for number, word in enumerate(OTHER)]
    content = "\n".join(lines).encode(encoding)
    with pytest.raises(UserError, match=f"without a byte-order mark.*{encoding}"):
        read(content)
    assert read(content, encoding) == lines


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(b"a.jpg 1\n" * 50_000 + "é.jpg 2".encode(encoding))[-2:] == ["a.jpg 1", "é.jpg 2"]


@pytest.mark.parametrize("between", [0, 1, 50_000])
@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("utf-8-sig", "cp1252")])
def test_a_list_joined_from_two_encodings_is_never_misread(read, encodings, between):
    first, last = ("café\n".encode(encoding) for encoding in encodings)
    try:
        assert read(first + b"cat\n" * between + last) == ["café", *["cat"] * between, "café"]
    except UserError as error:
        assert "as UTF-8" in str(error)


@pytest.mark.parametrize(("encoding", "edge"), [("utf-8", 4096), ("utf-8", 1 << 16), ("utf-16", 2048)])
def test_no_character_is_split_at_the_edge_of_a_piece(read, encoding, edge):
    for before in range(edge - 5, edge + 1):
        assert read(f"{'a' * before}🐱🐱\r\nb".encode(encoding)) == [f"{'a' * before}🐱🐱", "b"]


@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "shift_jis", "utf-8"])
def test_a_named_encoding_is_obeyed_unless_the_file_has_a_mark(read, encoding):
    for saved_as in (encoding, "utf-8-sig", "utf-16"):
        assert read("кот\n".encode(saved_as), encoding) == ["кот"]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"caf\xe9\n", "utf-8", "is not in utf-8.*check --encoding"),
        ("cat\n".encode("utf-16")[:-1], None, "is cut"),
        (("cat\n" * 9000).encode("utf-16")[:-1], None, "is cut"),
        (picture(), None, "not a text file"),
        (picture(kind="PNG"), None, "not a text file"),
        (b"0\tc\xe8\0t\n1\tdog\n2\towl\n ", None, "not a text file"),
        (b"\x1f\x8b\x08\0", None, "gunzip"),
        ("# 猫、犬\ncat\n".encode("shift-jis"), None, "neither UTF-8 nor Windows-1252.*--encoding"),
        (b"a\n" + b"b" * MAX_LINE, None, ":2: a line of over"),
    ],
    ids=range(9),
)
def test_what_is_not_text_is_named(read, content, encoding, message):
    with pytest.raises(UserError, match=message):
        read(content, encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_long_list_is_streamed(tmp_path, encoding):
    (tmp_path / "list.txt").write_bytes((("a" * 995 + ".jpg\n") * 99 + "é.jpg\n").encode(encoding) * 80)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_lines(tmp_path / "list.txt"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, peak < 2 << 20) == (8000, True)
