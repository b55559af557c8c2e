"""The Open Inference Protocol, through Triton's own client; and sockets and deadlines."""

import contextlib
import io
import json
import socket
import stat
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import pytest
import shop
from helpers import process
from servers import CANDIDATES, CONTEXT, running
from services import wait_for

import clickleaf
from clickleaf.serve import tensors

triton = pytest.importorskip("tritonclient.http")
HEADERS = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("served") / "ads.clickleaf")
    with running("serve", path, CLICKLEAF_TOKEN="secret") as client:
        client.headers.update(HEADERS)
        yield path, client, triton.InferenceServerClient(f"127.0.0.1:{client.base_url.port}")


def infer(client, columns, binary=True):
    inputs = []
    for name, values in columns.items():
        values = np.asarray(values, object if np.asarray(values).dtype.kind == "U" else None)
        inputs.append(triton.InferInput(name, values.shape, triton.np_to_triton_dtype(values.dtype)))
        inputs[-1].set_data_from_numpy(values, binary)
    outputs = [triton.InferRequestedOutput("p", binary)]
    return client.infer("ads", inputs, outputs=outputs, headers=HEADERS).as_numpy("p")


def test_health_and_metadata(served):
    _, plain, client = served
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ads", headers=HEADERS)
    assert not client.is_model_ready("other", headers=HEADERS) and not client.is_model_ready("ads")
    assert client.get_server_metadata(HEADERS)["extensions"] == ["binary_tensor_data"]
    found = client.get_model_metadata(plain.get("/v1/model").json()["name"], headers=HEADERS)
    kinds = {"ad": "BYTES", "site": "FP64", "price": "FP64", "visits": "FP64"}
    assert {one["name"]: one["datatype"] for one in found["inputs"]} == kinds and found["outputs"][0]["name"] == "p"


@pytest.mark.parametrize("binary", [False, True])
def test_it_gives_the_command_lines_predictions(served, later, binary, tmp_path, cli):
    rows = later[:300].assign(ad=later["ad"][:300].mask(later["visits"] == 1, "").mask(later["visits"] == 2, "Ünï"))
    rows = (rows if binary else rows.dropna())[["ad", "site", "price", "visits"]].assign(site=102)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = pd.read_csv(io.StringIO(cli("predict", served[0], tmp_path / "rows.csv")[1]))["p"]
    columns = {name: values.to_numpy(str if name == "ad" else None) for name, values in rows.items()}
    for site in ([102], np.float32([102]), ["102"], np.full((len(rows), 1), 102, np.uint8)):
        np.testing.assert_allclose(infer(served[2], columns | {"site": site}, binary), expected, rtol=1e-9)


def test_lists_vectors_and_tables_are_read_as_in_a_file(tmp_path):
    shop.items().to_parquet(tmp_path / "items.parquet")
    model = clickleaf.train(shop.visits(3000), "click", lookup=f"{tmp_path}/items.parquet:item_id", trees=5)
    rows = [
        {"item_id": f"i{n}", "page": "home", "recent": ["i2", "i9"], "taste": [0.5] * shop.LENGTH} for n in range(4)
    ]
    given = [("item_id", [4], "BYTES", [row["item_id"] for row in rows]), ("page", [1], "BYTES", ["home"])]
    given += [("recent", [1, 3], "BYTES", ["i2", "i9", ""]), ("taste", [1, shop.LENGTH], "FP32", [0.5] * shop.LENGTH)]
    request = tensors.Inference([tensors._Input(*fields) for fields in given])
    batch = tensors.batch_of_tensors(model.schema, tensors.read_tensors(request, np.empty(0, np.uint8)), 4, 0)
    np.testing.assert_allclose(model.probabilities(batch), model.predict(rows))


@pytest.mark.parametrize(
    ("change", "binary", "words"),
    [
        ({"name": "other"}, b"", "'ad'"),
        ({"shape": [3]}, b"", "its shape says 3"),
        ({"datatype": "FP128"}, b"", "no datatype"),
        ({"datatype": "FP64"}, b"", "Input 'ad'"),
        ({"data": [{}, {"a": []}]}, b"", "ad"),
        ({"name": "price"}, b"", "twice"),
        ({"shape": [3], "data": ["a"] * 3}, b"", "2 and 3 rows"),
        ({"parameters": {"binary_data_size": 9}}, b"\xff\xff\xff\x7fa\0\0\0\0", "do not hold 2 values"),
        ({"parameters": {"binary_data_size": 9}}, b"\1\0\0\0\xff\0\0\0\0", "cannot be read"),
        ({}, b"more", "4 bytes follow"),
    ],
)
def test_bad_tensors_get_a_clear_error(served, change, binary, words):
    inputs = [{"name": "ad", "shape": [2], "datatype": "BYTES", "data": ["ad1", "ad2"]} | change]
    inputs += [{"name": name, "shape": [2], "datatype": "FP64", "data": [1, 2]} for name in ("site", "price", "visits")]
    text = json.dumps({"inputs": inputs}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    reply = served[1].post("/v2/models/ads/infer", content=text + binary, headers=headers)
    assert reply.status_code == 422 and words in reply.json()["error"]


def test_a_socket_and_deadlines(served, tmp_path):
    path, request = tmp_path / "s", {"context": CONTEXT, "candidates": CANDIDATES, "shown": True}
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(path))
    arguments = "serve", served[0], "--socket", path, "--deadline", "0.001ms"
    arguments += "--impressions", tmp_path / "shown", "--clicks", tmp_path / "clicked"
    with (
        subprocess.Popen([sys.executable, "-m", "clickleaf", *map(str, arguments)]) as child,
        httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://bidder") as client,
    ):

        def ready():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/v2/health/ready").is_success

        try:
            wait_for(ready, 120)
            assert stat.S_IMODE(path.stat().st_mode) == 0o660 and "in use" in process(*arguments).stderr
            assert client.post("/v1/rank", json=request | {"request_id": "late"}).status_code == 504
            assert client.post("/v1/rank", json=request, headers={"Deadline-Ms": "60000"}).status_code == 200
            assert client.post("/v1/click", json={"request_id": "r", "item_id": 1}).status_code == 202
            assert "clickleaf_deadlines_missed_total 1.0" in client.get("/metrics").text
        finally:
            child.terminate()
    logged = "".join(file.read_text() for file in (tmp_path / "shown").iterdir())
    assert not path.exists() and "ad7" in logged and '"late"' not in logged
