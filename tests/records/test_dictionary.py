import pytest

from resnet.errors import UserError
from resnet.records.dictionary import read_dictionary
from tests.support import shared_data


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "names.txt").write_bytes(text.encode(encoding))
    return read_dictionary(tmp_path / "names.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "café\ntraffic light\n7 up\n",
        "name\r\n# a comment\r\ncafé\r\n\r\ntraffic light \r\n7 up",
        "0\tcafé\n1\ttraffic\tlight\n2\t7 up\n",
        "My classes\nindex name\n2 7 up\n0 café\n1 traffic light\n",
        'index;name;\n0;café;\n1;"traffic light";\n;;\n2;7 up;\n',
        "```\n0.0\tcafé\n1.0\ttraffic light\n2E+00\t7 up\n```\n",
        "0: café\n1: traffic light\n2: 7 up\n",
        "n00000001 café\nn00000002 traffic light\nn00000003 7 up\n",
        "LabelName,DisplayName\n/m/01,café\n/m/02,traffic light\n/m/03,7 up\n",
    ],
)
def test_every_form_gives_the_same_names(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).names == ["café", "traffic light", "7 up"]


@pytest.mark.parametrize(
    "text",
    [
        'name,description\ncrane,"a tall, grey bird"\n7 up,\n',
        "My classes\nCode,Description\ncrane,a tall, grey bird\n7 up\n",
        "index\tname\tdescription\n1.0\t7 up\t\n0.0\tcrane\ta tall, grey bird\n",
        '"Description";"Name";"id";"colour";\r\n"a tall,\r\ngrey bird";crane;0;red;\r\n;7 up;1;;\r\n',
        "id,parent name,name,description\nn00000001,bird,crane,a tall, grey bird\nn00000002,drink,7 up,\n",
        "index\tid\tparent\tclass name\tdescription\n0\ta\t-1\tcrane\ta tall, grey bird\n1\tb\t0\t7 up\n",
    ],
)
def test_a_column_describes_the_classes(tmp_path, text):
    dictionary = read(tmp_path, text)
    assert (dictionary.names, dictionary.descriptions) == (["crane", "7 up"], ["a tall, grey bird", ""])
    assert dictionary.parents == ([-1, 0] if "-1" in text else None)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("LabelName,Description\n/m/01,cat\n/m/02,dog\n", ["cat", "dog"]),
        ("label,description\n0,cat\n1,dog\n", ["cat", "dog"]),
        ("0,title\n1,description\n2,price\n", ["title", "description", "price"]),
        ("description\nprice\n", ["description", "price"]),
    ],
)
def test_the_word_description_alone_describes_nothing(tmp_path, text, names):
    dictionary = read(tmp_path, text)
    assert (dictionary.names, dictionary.descriptions) == (names, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,description\n,a bird\ncat,a pet\n", ":2: the class has no name"),
        ('name,description\nowl,"a bird\ncat,a pet\n', ":2: a quote is out of place"),
        ("description,name\na small, wise bird,owl\n", ":2: more cells than the heading"),
        ("kind,sort,description\nowl,bird,wise\n", "which column has the class names"),
        ("", "names no class"),
        ("name,description\n", "names no class"),
        ("1 cat\n2 dog\n", "has no class 0"),
        ("0 cat\n0 dog\n", ":2: 0 is not a new index"),
        ("0 cat\ndog\n2 owl\n", ":2: 'dog' lacks the index"),
        ("0 a -1 root\n1 b 2 x\n2 c 1 y\n", "do not lead to a root"),
        ("0 a -1 root\n1 b 9 x\n", "do not lead to a root"),
        ("cat,1\ndog,0\n", "put indices first"),
        ("0 n00000001 (1) a\n1 n00000002 0 b\n2 n00000003 0 c\n", "looks like a hierarchy"),
        ("PK\x03\x04...", "save it as CSV"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_words_are_looked_up_by_id_name_or_any_case(tmp_path):
    dictionary = read(tmp_path, "n00000001 Sea lion\nn00000002 crane\nn00000003 crane\n")
    assert [dictionary.index_of(word) for word in ("n00000003", "Sea lion", "sea_lion")] == [2, 0, 0]
    for word, message in (("crane", "names classes 1 and 2"), ("sea lino", "did you mean Sea lion")):
        with pytest.raises(ValueError, match=message):
            dictionary.index_of(word)


def test_real_dictionaries():
    folder = shared_data("ml-images-lists")
    tree = read_dictionary(folder / "dictionary_and_semantic_hierarchy.txt")
    rows = [line.split("\t") for line in (folder / "dictionary_and_semantic_hierarchy.txt").read_text().splitlines()]
    assert tree.names == [" ".join(row[3].split()) for row in rows[1:]]
    assert tree.parents == [int(row[2]) for row in rows[1:]]
    assert tree.ancestors(9416) == [9413, 3]
    flat = read_dictionary(folder / "imagenet2012_dictionary.txt")
    assert (len(flat.names), flat.names[0]) == (1000, "tench Tinca tinca")
