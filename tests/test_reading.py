"""Files as programs write them and as people save them."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import make_log, timed
from hypothesis import given
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.config import Config, configure
from clickleaf.data.batch import Batch
from clickleaf.data.inference import infer_schema
from clickleaf.data.log import Log
from clickleaf.data.ordering import in_learning_order
from clickleaf.data.readers import blocks, delimited, sparse_text
from clickleaf.data.readers.layout import Layout
from clickleaf.data.readers.plain_cells import PlainCells
from clickleaf.data.schema import Column, Schema

CLEAN = "click,ad,price,visits\n1,a,1.5,3\n0,b,,4\n0,a,2.25,\n1,c,10.0,7\n0,,3.5,1\n0,b,0.5,2\n"


def read(data, **options):
    log = Log(data, configure(**{"label": "click"} | options))
    schema = infer_schema(log)
    return schema, Batch.concatenate(list(log.batches(schema)))


def written(folder, content, name="log.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_same(batch, other):
    for name in ("numbers", "keys", "clicks", "trials", "time"):
        assert np.array_equal(getattr(batch, name), getattr(other, name), equal_nan=True), name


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
    CLEAN.encode("utf-16"): "not UTF-8",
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
        theirs = delimited.split_with_arrow(block, Layout(",", list("abcde"[:columns])))
        assert [column.to_pylist() for column in ours.values()] == [column.to_pylist() for column in theirs]


NUMBERS = st.sampled_from(["", "NA", "true", " 7 ", "7.00", "-3", "1e3", "$5", "0.30000000000000004"])
NUMBERS |= st.integers(0, 10**10).map(str)
WORDS = NUMBERS | st.text("aZ?<>/'-e\u0301\u00e9", max_size=11)


@given(st.lists(st.tuples(NUMBERS, NUMBERS, WORDS), min_size=1, max_size=8), st.integers(0, 600), st.booleans())
def test_cells_read_in_place_equal_those_read_through_arrow(odd_rows, plain_rows, crlf):
    schema = Schema(Config(), [Column("n", "number"), Column("i", "integer"), Column("c", "category")])
    rows = [*((str(n), str(n * n), f"v{n}") for n in range(plain_rows)), *odd_rows]
    text = "".join(",".join(("x", *row)) + ("\r\n" if crlf else "\n") for row in rows)
    layout = Layout(",", ["unused", "N", "i", "c"], decimal=".")
    chunks = [delimited.parse_block(blocks.Block("f", 1, t.encode()), layout) for t in (text, f'"x"{text[1:]}')]
    assert [isinstance(chunk.columns, PlainCells) for chunk in chunks] == [True, False]
    assert_same(*(schema.batch(chunk, labelled=False) for chunk in chunks))


def test_a_column_that_begins_late_gets_its_own_kind():
    frame = make_log(200_000).assign(price=lambda rows: rows["price"].where(rows.index > 150_000))
    assert {column.name: column.kind for column in read(frame)[0].columns}["price"] == "number"


def test_polars_frames_of_any_type_read_as_pandas_does(log):
    import polars as pl

    frame, types = pl.from_pandas(log), {"site": pl.Int128}
    objects = pl.Series("ad", list(log["ad"]), pl.Object)
    for other in (frame, frame.cast(types | {"ad": pl.Categorical}), frame.with_columns(objects), pa.table(frame)):
        assert_same(read(other)[1], read(log)[1])


def test_column_kinds_need_no_flags(tmp_path):
    text = "click,zip,code,user_id,count,price,long\n" + "".join(
        f"{n % 2},00{n},{n + 10}e45678,{n},{n},{n}.5,{10**18 + n}\n" for n in range(9)
    )
    kinds = {column.name: column.kind for column in read(written(tmp_path, text))[0].columns}
    assert kinds == dict.fromkeys(("zip", "code", "user_id", "long"), "category") | {
        "count": "integer",
        "price": "number",
    }


def test_labels_weights_and_aggregates():
    frame = pd.DataFrame(
        {"click": ["Won", "lost", "won"], "n": [1, 0, 3], "shown": [2, 5, 3], "w": [1, 2, 0.5], "x": list("abc")}
    )
    assert read(frame, positive="won", weight="w")[1].clicks.tolist() == [1, 0, 0.5]
    counted = read(frame, label="n", out_of="shown", weight="w")[1]
    assert (counted.clicks.tolist(), counted.trials.tolist()) == ([1, 0, 1.5], [2, 10, 1.5])
    with pytest.raises(InputError, match="is more than the row's 'n'"):
        read(frame, label="shown", out_of="n")
    with pytest.raises(InputError, match="is not a weight"):
        read(frame.assign(w=-1), positive="won", weight="w")
    with pytest.raises(InputError, match="'drew' is neither"):
        read(pd.concat([frame, frame, frame[:1].assign(click="drew")]), positive="won")


def test_folders_globs_and_their_order(tmp_path):
    for day in (10, 2, 1):
        written(tmp_path, f"click,day\n1,{day}\n0,{day}\n", f"logs/day_{day}.csv")
    written(tmp_path, "", "logs/_SUCCESS")
    for data in (tmp_path / "logs", str(tmp_path / "logs/day_*.csv"), [tmp_path / "logs", tmp_path / "logs/day_1.csv"]):
        assert read(data)[1].numbers[0].tolist() == [1, 1, 2, 2, 10, 10]
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "absent.csv")


def test_parquet_with_partitions_structs_lists_and_a_new_column(tmp_path):
    for day in range(20):
        columns = {"click": [0, 1], "user": [{"age": 30.5, "city": "x"}, None], "tags": [["a", "b", "a"], None]}
        (tmp_path / f"day={day}").mkdir()
        pd.DataFrame(columns | ({"added": [1.5, 2.5]} if day == 13 else {})).to_parquet(
            tmp_path / f"day={day}/part.parquet"
        )
    schema, batch = read(tmp_path)
    kinds = {column.name: column.kind for column in schema.columns}
    assert kinds == {"day": "integer", "user.age": "number", "user.city": "category", "tags": "set", "added": "number"}
    assert np.isfinite(batch.numbers[-1]).sum() == 2
    assert np.diff(batch.bags.offsets)[:2].tolist() == [2, 0]


def test_json_lines_with_mixed_types_absent_keys_and_a_bad_line(tmp_path):
    rows = [
        {"click": 1, "item": 7, "day": "2026-01-01"},
        {"click": 0, "item": "7"},
        {"click": 0, "item": 2**70, "day": None},
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    keys = read(written(tmp_path, text, "a.jsonl"))[1].keys
    assert keys[0, 0] == keys[0, 1] != keys[0, 2]
    assert keys[1, 1] == keys[1, 2]
    assert read(written(tmp_path, text.split("\n")[0], "a.jsonl"))[1].keys[1, 0] == keys[1, 0]
    with pytest.raises(InputError, match=r"a\.jsonl, line 4: '\{oops'"):
        read(written(tmp_path, text + "{oops\n", "a.jsonl"))


def test_criteo(tmp_path):
    line = "\t".join(["1", *map(str, range(13)), *["12e45678", '"x'] * 13]) + "\n"
    schema, batch = read(written(tmp_path, line * 3, "a.tsv"), format="criteo", label=None)
    assert [column.name for column in schema.number_columns] == [f"I{n}" for n in range(1, 14)]
    assert batch.keys.shape == (39, 3)


def test_vowpal_wabbit_text(tmp_path):
    text = "1 2 'first |user:2 age:0.25 bob |ad x\n\n-1 second|ad x:0 y:-1e-1\r\n0.5 | z\n"
    schema, batch = read(written(tmp_path, text, "a.vw"))
    assert [column.name for column in schema.columns] == ["user", "ad", "features", "(other)"]
    assert (batch.clicks.tolist(), batch.trials.tolist()) == ([2, 0, 0.5], [2, 1, 1])
    assert batch.bags.offsets.tolist() == [0, 3, 4, 5]
    np.testing.assert_allclose(batch.bags.values, [0.5, 2, 1, -0.1, 1])
    assert batch.bags.columns.tolist() == [0, 0, 1, 1, 2]
    with pytest.raises(InputError, match=r"line 5: cannot read 'y:oops'"):
        read(written(tmp_path, text + "1 |a y:oops\n", "a.vw"))


@pytest.mark.parametrize("form", ["vw", "libsvm"])
def test_lines_that_end_in_a_carriage_return(form, tmp_path):
    text = {"vw": "1 |a x\r-1 |a y\r1 |a z\r", "libsvm": "1 3:1\r0 4:1\r1 5:1\r"}[form]
    assert read(written(tmp_path, text, f"log.{form}"))[1].clicks.tolist() == [1, 0, 1]


def test_a_title_above_criteos_rows_is_no_row(tmp_path):
    rows = "".join("\t".join([label, *"1" * 13, *["0a1b2c3d"] * 26]) + "\n" for label in "010")
    path = written(tmp_path, "2 days of ads" + "\t" * 39 + "\n" + rows, "log.tsv")
    assert read(path, label=None, format="criteo")[1].clicks.tolist() == [0, 1, 0]


def test_libsvm_and_libffm(tmp_path):
    svm = read(written(tmp_path, "+1 qid:3 1:0.5 7:2 # note\n-1 7:1\n", "a.txt"), format="libsvm")[1]
    assert svm.bags.values.tolist() == [0.5, 2, 1]
    assert svm.bags.keys[1] == svm.bags.keys[2]
    ffm = read(written(tmp_path, "1 0:5:1 1:5:0.5\n0 1:5:1\n", "a.txt"), format="libffm")[1]
    assert ffm.bags.columns.tolist() == [0, 1, 1]
    assert ffm.bags.keys[0] != ffm.bags.keys[1] == ffm.bags.keys[2]
    with pytest.raises(InputError, match="libffm"):
        read(written(tmp_path, "1 5:1\n", "a.txt"), format="libffm")


@given(st.sampled_from(sparse_text.FORMATS), st.text("01 |:.#'e-\nqa\t", max_size=80))
def test_sparse_parsers_give_rows_or_a_message(form, text):
    try:
        chunk = sparse_text.parse_block(blocks.Block("f", 1, text.encode()), sparse_text.FORMATS.index(form))
    except InputError as error:
        assert "line" in str(error)
    else:
        assert chunk.sparse.offsets[-1] == len(chunk.sparse.keys)
        assert np.isfinite(chunk.sparse.values).all()
        assert chunk.sparse.columns.max(initial=0) < max(len(chunk.namespaces), 1)


@given(st.text("a1: |", max_size=8), st.sampled_from([0, 58, 70]))
def test_a_token_ends_alike_wherever_it_stands(text, lead):
    token = ("a" * lead + text).encode()
    near_the_end, inside = (np.frombuffer(token + b"\n" * room, np.uint8) for room in (1, 80))
    word = token.split(b" ")[0].split(b"|")[0]
    colons = [at for at, byte in enumerate(word) if byte == ord(":")] or [len(word)]
    assert sparse_text._token(inside, 0) == sparse_text._token(near_the_end, 0) == (len(word), colons[0], colons[-1])


def test_sets_and_words_carry_signal():
    random = np.random.default_rng(0)
    tags = [list(random.choice(list("abcdefgh"), 3)) for _ in range(4000)]
    click = random.random(4000) < [0.6 if "a" in row else 0.1 for row in tags]
    listed = clickleaf.train({"click": click, "tags": tags}, "click")
    worded = clickleaf.train(
        {"click": click, "tags": [", ".join(row) for row in tags]}, "click", text="tags", learner="wide-deep"
    )
    np.testing.assert_allclose(listed.predict({"tags": [["b", "a", "c"], ["d", "b", "c"]]}), [0.6, 0.1], atol=0.1)
    np.testing.assert_allclose(worded.predict({"tags": ["B? A. c", "d b c"]}), [0.6, 0.1], atol=0.1)


def test_time_adds_a_local_hour_and_weekday_and_narrows_the_log():
    frame = timed(make_log(48), "2026-03-02T00:00Z", "1h")
    schema, batch = read(frame, time="time", timezone="Asia/Tokyo")
    assert [column.name for column in schema.columns[-2:]] == ["time.hour", "time.weekday"]
    assert batch.numbers[-2:, [0, 15]].tolist() == [[9, 0], [0, 1]]
    narrowed = Log(frame, schema.config, since="2026-03-02T10:00Z", until="2026-03-02T13:00Z")
    assert sum(map(len, narrowed.batches(schema))) == 3


@pytest.mark.parametrize("budget", [10**9, 200_000])
def test_rows_are_ordered_by_time_in_memory_or_on_disk(budget):
    frame = timed(make_log(20_000))
    (schema, ordered), shuffled = read(frame, time="time"), frame.sample(frac=1, random_state=0)
    with in_learning_order(Log(shuffled, schema.config), lambda log: log.batches(schema), budget) as spool:
        result = Batch.concatenate(list(spool))
    assert_same(result, ordered)
    assert result.serial.tolist() == list(range(20_000))
