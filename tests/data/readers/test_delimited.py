"""CSV as programs write it and as people save it."""

import gzip

import pyarrow as pa
import pytest
from helpers import make_log
from hypothesis import given
from hypothesis import strategies as st
from reading import assert_same, read, written

from clickleaf import InputError
from clickleaf.config.training import Config
from clickleaf.data.log import Log
from clickleaf.data.readers import blocks, delimited
from clickleaf.data.readers.dialect import Dialect
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.data.schema import Column, Schema

CLEAN = "click,ad,price,visits\n1,a,1.5,3\n0,b,,4\n0,a,2.25,\n1,c,10.0,7\n0,,3.5,1\n0,b,0.5,2\n"


VARIANTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "a byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n0,a", "\n,,,\n0,a") + ",,,\n",
    "an empty first row": ",,,\n" + CLEAN,
    "files joined end to end": CLEAN.replace("\n1,c", "\n\ufeffclick,ad,price,visits\n1,c"),
    "a title": "Clicks, week 3\nexported today\n\n" + CLEAN,
    "a separator line": "sep=,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "upper case": CLEAN.replace("click,ad,price", "CLICK,Ad,PRICE"),
    "NA": CLEAN.replace(",,", ",NA,").replace(",\n", ",null\n"),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.split()),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "yes and no": CLEAN.replace("\n1,", "\nYes,").replace("\n0,", "\nNO,"),
    "true and false": CLEAN.replace("\n1,", "\nTRUE,").replace("\n0,", "\nfalse,"),
    "minus one": CLEAN.replace("\n0,", "\n-1,"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_file_reads_as_the_clean_one(variant, tmp_path):
    assert_same(read(written(tmp_path, VARIANTS[variant]))[1], read(written(tmp_path, CLEAN, "clean.csv"))[1])


FAULTS = {
    CLEAN + "1,a,2\n": r"log\.csv, line 8: '1,a,2' has 3 values where 4",
    CLEAN + "\nmaybe,a,2,2\n": r"log\.csv, line 9, column 'click': 'maybe' is not a label",
    CLEAN + ",a,2,2\n": "line 8, column 'click': an empty value is not a label",
    CLEAN + "2,a,2,2\n": "--learner softmax",
    "Title\n" + CLEAN + "1,a,cheap,2\n": "line 9, column 'price': 'cheap' is not a number.*--categorical price",
    CLEAN.replace("click", "clicks"): "no column 'click'. Did you mean 'clicks'",
    CLEAN.replace("visits", "ad"): "two columns are named 'ad'",
    CLEAN * 2 + "1,a,2,2\n2,a,2,2\n": "line 16, column 'click'",
    CLEAN.replace(",b,,", ',"b,,'): "line 3: the quotation mark before 'b,,4' is not closed",
    CLEAN.replace(",b,", ',"b,', 1).replace(",c,", ',c",'): "line 3: the quotation mark before 'b,,4' is not closed",
    'click,n,note\n1,1,ok\n0,2,"big tv\n1,3,ok': "line 3: the quotation mark before 'big tv' is not closed",
    'click,n,note\n0,2,"big tv\n\n1,,ok\n0,4,tv 5"\n1,5,ok\n': "line 2: the quotation mark before 'big tv'",
    "": "is empty",
    "click,ad\n": "has no rows",
    "click;price\n1;1,234\n0;2,500\n": "--decimal",
    CLEAN.encode("utf-16-le"): "not UTF-8",
    (CLEAN + "1,café,1,1\n").encode("latin-1"): "line 8: this is not UTF-8",
}


@pytest.mark.parametrize("content", FAULTS, ids=lambda content: FAULTS[content])
def test_a_bad_file_is_refused_with_the_place_and_cause(content, tmp_path):
    with pytest.raises(InputError, match=FAULTS[content]):
        read(written(tmp_path, content))


def test_prose_over_two_lines_is_not_taken_for_rows(tmp_path):
    assert len(read(written(tmp_path, 'click,n,note\n1,1,ok\n0,2,"Sizes:\nsmall, medium, large"\n'))[1]) == 2


def test_a_name_matches_however_its_accents_are_written(tmp_path):
    schema, batch = read(written(tmp_path, CLEAN.replace("ad", "caf\u00e9")))
    other = Log(written(tmp_path, CLEAN.replace("ad", "cafe\u0301"), "other.csv"), schema.config)
    assert_same(next(other.batches(schema)), batch)


def test_compression_and_a_cut_off_archive(tmp_path):
    text = make_log(3000).to_csv(index=False).encode()
    plain = read(written(tmp_path, text))[1]
    for name, packed in (("a.csv.gz", gzip.compress(text)), ("a.csv.zst", pa.compress(text, "zstd", asbytes=True))):
        assert_same(read(written(tmp_path, packed, name))[1], plain)
        with pytest.raises(InputError, match="cut off"):
            read(written(tmp_path, packed[:-50], name))


def test_blocks_change_neither_rows_nor_line_numbers(tmp_path, monkeypatch):
    frame = make_log(500).assign(note=['two\nlines, "quoted"', "plain"] * 250)
    path = written(tmp_path, frame.to_csv(index=False))
    whole = read(path)[1]
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 997)
    assert_same(read(path)[1], whole)
    with pytest.raises(InputError, match="line 752, column 'price'"):
        read(written(tmp_path, path.read_text() + "1,a,100,oops,1,0.5,x\n"))


@given(
    st.integers(2, 5),
    st.lists(st.text('ab,\r\n" 1', max_size=24) | st.text("xyz12", max_size=40), max_size=60),
    st.booleans(),
)
def test_the_fast_splitter_agrees_with_arrow_or_declines(columns, cells, crlf):
    lines = [",".join(cells[at : at + columns]) for at in range(0, len(cells) - columns + 1, columns)]
    block = blocks.Block("f", 1, "".join(line + ("\r\n" if crlf else "\n") for line in lines).encode())
    ours = PlainCells.split(block.data, block.lines, "abcde"[:columns], ",", quoted=True)
    if lines and not set('",\r\n') & set("".join(cells)) and all(line.strip(", ") for line in lines):
        assert ours
    if ours:
        theirs = delimited.split_with_arrow(block, Dialect(",", list("abcde"[:columns])))
        assert [column.to_pylist() for column in ours.values()] == [column.to_pylist() for column in theirs]


NUMBERS = st.sampled_from(["", "NA", "true", " 7 ", "7.00", "-3", "1e3", "$5", "0.30000000000000004"])


NUMBERS |= st.integers(0, 10**10).map(str)


WORDS = NUMBERS | st.text("aZ?<>/'-e\u0301\u00e9", max_size=11)


@given(st.lists(st.tuples(NUMBERS, NUMBERS, WORDS), min_size=1, max_size=8), st.integers(0, 600), st.booleans())
def test_cells_read_in_place_equal_those_read_through_arrow(odd_rows, plain_rows, crlf):
    schema = Schema(Config(), [Column("n", "number"), Column("i", "integer"), Column("c", "category")])
    rows = [*((str(n), str(n * n), f"v{n}") for n in range(plain_rows)), *odd_rows]
    text = "".join(",".join(("x", *row)) + ("\r\n" if crlf else "\n") for row in rows)
    dialect = Dialect(",", ["unused", "N", "i", "c"], decimal=".")
    chunks = [delimited.parse_block(blocks.Block("f", 1, t.encode()), dialect) for t in (text, f'"x"{text[1:]}')]
    assert [isinstance(chunk.columns, PlainCells) for chunk in chunks] == [True, False]
    assert_same(*(schema.batch(chunk, labelled=False) for chunk in chunks))


def test_criteo(tmp_path):
    line = "\t".join(["1", *map(str, range(13)), *["12e45678", '"x'] * 13]) + "\n"
    schema, batch = read(written(tmp_path, line * 3, "a.tsv"), format="criteo", label=None)
    assert [column.name for column in schema.number_columns] == [f"I{n}" for n in range(1, 14)]
    assert batch.keys.shape == (39, 3)


def test_a_title_above_criteos_rows_is_no_row(tmp_path):
    rows = "".join("\t".join([label, *"1" * 13, *["0a1b2c3d"] * 26]) + "\n" for label in "010")
    path = written(tmp_path, "2 days of ads" + "\t" * 39 + "\n" + rows, "log.tsv")
    assert read(path, label=None, format="criteo")[1].clicks.tolist() == [0, 1, 0]
