"""Vowpal Wabbit, libsvm and libffm text."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import read, written

from clickleaf import InputError
from clickleaf.data.readers import blocks, sparse_text


def test_vowpal_wabbit_text(tmp_path):
    text = "1 2 'first |user:2 age:0.25 bob |ad x\n\n-1 second|ad x:0 y:-1e-1\r\n0.5 | z\n"
    schema, batch = read(written(tmp_path, text, "a.vw"))
    assert [column.name for column in schema.columns] == ["user", "ad", "features", "(other)"]
    assert (batch.clicks.tolist(), batch.trials.tolist()) == ([2, 0, 0.5], [2, 1, 1])
    assert batch.bags.offsets.tolist() == [0, 3, 4, 5]
    np.testing.assert_allclose(batch.bags.values, [0.5, 2, 1, -0.1, 1])
    assert batch.bags.columns.tolist() == [0, 0, 1, 1, 2]
    with pytest.raises(InputError, match=r"line 5: cannot read 'y:1x'"):
        read(written(tmp_path, text + "1 |a y:1x\n", "a.vw"))


@pytest.mark.parametrize("form", ["vw", "libsvm"])
def test_lines_that_end_in_a_carriage_return(form, tmp_path):
    text = {"vw": "1 |a x\r-1 |a y\r1 |a z\r", "libsvm": "1 3:1\r0 4:1\r1 5:1\r"}[form]
    assert read(written(tmp_path, text, f"log.{form}"))[1].clicks.tolist() == [1, 0, 1]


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


def test_vowpal_wabbits_base_unnamed_features_and_namespaces_of_any_name(tmp_path):
    text = "1 2 0.5 t|weight :3 :4 |request_id city:paris\n-1 1 0 |weight 0:3 1:4 |request_id city:rome\n"
    schema, batch = read(written(tmp_path, text, "a.vw"))
    assert [column.name for column in schema.columns] == ["weight", "request_id", "(other)"]
    assert (batch.offset.tolist(), batch.bags.values.tolist()) == ([0.5, 0], [3, 4, 1] * 2)
    assert (batch.bags.keys[:3] == batch.bags.keys[3:]).tolist() == [True, True, False]
