"""The model file: damage, lies and versions."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
import traffic
from hypothesis import given, settings
from hypothesis import strategies as st

import clickleaf
from clickleaf import InputError
from clickleaf.model import file

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    model.save(path)
    return path


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_any_damage_is_noticed(saved, place, cut):
    content = bytearray(saved.read_bytes())
    at = int(place * len(content))
    content[at] ^= 0x41
    saved.with_name("damaged").write_bytes(content[:at] if cut else content)
    with pytest.raises(InputError, match="damaged"):
        clickleaf.load(saved.with_name("damaged"))


def rewritten(path, change):
    """The file with its header and tensors changed, under a checksum that matches."""
    with safetensors.safe_open(path, "np") as opened:
        header = json.loads(opened.metadata()["clickleaf"])
    tensors = safetensors.numpy.load_file(path)
    change(header, tensors)
    header["checksum"] = file.checksum(header["state"], tensors)
    safetensors.numpy.save_file(tensors, path.with_name("rewritten"), {"clickleaf": json.dumps(header)})
    return path.with_name("rewritten")


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_a_file_that_lies_is_refused_or_harmless(saved, later, seed):
    random = np.random.default_rng(seed)

    def lie(header, tensors):
        name = random.choice([name for name, tensor in tensors.items() if tensor.size])
        if seed % 3 == 0:
            tensors[name] = tensors[name][:-1].copy()
        elif seed % 3 == 1:
            tensors[name].flat[random.integers(tensors[name].size)] = np.array(
                random.choice([-7, 0, 200, 10**6])
            ).astype(tensors[name].dtype)
        else:
            number = random.choice(list(re.finditer(r"(?<=[:,\[])\d+(?=[,\]}])", header["state"])))
            header["state"] = (
                header["state"][: number.start()] + random.choice(["-1", "0", "77"]) + header["state"][number.end() :]
            )

    with contextlib.suppress(InputError), np.errstate(all="ignore"):
        assert len(clickleaf.load(rewritten(saved, lie)).update(later[:200]).predict(later[:200])) == 200


def test_a_newer_format_says_so(saved):
    with pytest.raises(InputError, match="newer clickleaf"):
        clickleaf.load(rewritten(saved, lambda header, _: header.update(format=99)))


def test_a_failed_save_keeps_the_old_file(model, saved, monkeypatch):
    before = saved.read_bytes()

    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match="No space"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert not list(saved.parent.glob(".*"))


def test_it_is_as_readable_as_any_new_file(saved):
    saved.with_name("plain").touch()
    assert saved.stat().st_mode == saved.with_name("plain").stat().st_mode


@pytest.mark.parametrize("version", range(1, file.FORMAT_VERSION))
def test_files_of_every_released_format_open_whole(version, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy")
    rows = pd.read_parquet(folder / "rows.parquet")
    for column in rows.filter(like="p "):
        model = clickleaf.load(folder / f"{column[2:]}.clickleaf")
        np.testing.assert_allclose(model.predict(rows).reshape(len(rows), -1)[:, -1], rows[column], rtol=1e-5)
        model.update(rows)
    sources = traffic.write_events(tmp_path / "events", rows)
    renamed = [path.rename(path.with_stem(f"later-{path.stem}")) for path in sources]
    status = clickleaf.Stream(folder / "fresh.clickleaf", *renamed, folder / "state").run(until_end=True, complete=True)
    assert status["impressions"] == 1000
