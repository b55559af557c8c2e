"""A real S3-compatible server on loopback: SeaweedFS."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from pyarrow import fs
from pyarrow import parquet as pq
from services import free_port, wait_for

import clickleaf
from clickleaf.stream.state.registry import ModelRegistry

KEY, SECRET = "tester", "s3cret-for-tests"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Gives the URL of a path in a bucket, and the file system."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed")
    folder, port = tmp_path_factory.mktemp("store"), free_port()
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    command = [
        "weed",
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.config=users.json",
        *ports,
    ]
    command += ["-master.volumeSizeLimitMB=64", "-master.telemetry=false", "-volume.minFreeSpace=0"]
    settings = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    with (
        pytest.MonkeyPatch.context() as patch,
        subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server,
    ):
        for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(f"AWS_{name}", value)
        system = fs.FileSystem.from_uri(f"s3://logs{settings}&allow_bucket_creation=true")[0]

        def ready():
            assert server.poll() is None
            try:
                system.create_dir("logs")
                with system.open_output_stream("logs/days/_SUCCESS") as out:
                    return out.write(b"x")
            except OSError:
                return False

        try:
            wait_for(ready, 90)
            yield (lambda path: f"s3://logs/{path}{settings}"), system
        finally:
            server.kill()


def test_data_and_models_at_urls(store, cli, log, model, later, tmp_path):
    url, system = store
    log[:3000].to_csv(tmp_path / "day 9.csv.gz", index=False)
    log[3000:].to_parquet(tmp_path / "day 10.parquet")
    for path in tmp_path.iterdir():
        fs.copy_files(str(path), f"logs/days/{path.name}", destination_filesystem=system)
    assert cli("train", url("days"), "--label", "click", "--out", url("models/first"))[0] == 0
    stored = clickleaf.load(url("models/first"))
    assert np.array_equal(stored.predict(later), clickleaf.train(tmp_path, "click").predict(later))
    assert [file.name for file in stored.files] == ["day 9.csv.gz", "day 10.parquet"]
    assert (
        cli("predict", url("models/first"), url("d*/*.parquet"), "--columns", "ad", "--out", url("p.parquet"))[0] == 0
    )
    with system.open_input_file("logs/p.parquet") as file:
        assert np.array_equal(pq.read_table(file)["p"], stored.predict(log[3000:]))
    assert "already" in cli("update", url("models/first"), tmp_path / "day 10.parquet", "--out", url("models/next"))[2]
    assert "also an input" in cli("predict", url("models/first"), url("days"), "--out", url("days/day 10.parquet"))[2]
    registry = ModelRegistry(url("registry"))
    registry.publish(model, 1.0)
    assert np.array_equal(
        clickleaf.load(url(f"registry/{registry.get('latest').decode()}")).predict(later), model.predict(later)
    )


def test_messages_name_the_cause_and_no_secret(store, cli, model, tmp_path):
    url, _ = store
    model.save(tmp_path / "model")
    with_keys = url("absent.csv").replace("s3://", f"s3://{KEY}:{SECRET}@")
    status, _, error = cli("predict", tmp_path / "model", with_keys)
    assert (status, error) == (2, "Error: s3://logs/absent.csv: no such file, or no data files in it.\n")
    status, _, error = cli("predict", tmp_path / "model", with_keys.replace(SECRET, "wrong-secret"))
    assert (status, "ACCESS_DENIED" in error, "wrong-secret" in error) == (1, True, False)
    assert "no such bucket" in cli("snapshot", tmp_path / "model", "--out", url("m").replace("logs", "other"))[2]
