"""Tables and job folders, as Spark, Athena, Dask and Delta write them."""

import gzip

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import read, written

import clickleaf
from clickleaf import InputError
from clickleaf.data.readers.paths import expand


def rows_in(data, **options):
    return len(read(data, **options)[1])


def test_a_delta_tables_replaced_files_are_not_read(log, tmp_path):
    table = tmp_path / "a table"
    deltalake.write_deltalake(table, log.assign(click=0, day="a b"), partition_by="day")
    deltalake.write_deltalake(table, log.assign(day="a b"), mode="overwrite")
    for data in (table, table / "*/*.parquet", next(table.glob("day=*")), sorted(table.glob("*/*.parquet"))):
        schema, batch = read(data)
        assert (len(batch), batch.clicks.sum()) == (len(log), log["click"].sum())
        assert schema.columns[0].levels == ("a b",)


def test_a_delta_table_whose_files_alone_would_mislead(log, tmp_path):
    deltalake.write_deltalake(tmp_path, log)
    commit = next(tmp_path.glob("_delta_log/*.json"))
    commit.write_text(
        commit.read_text().replace('"configuration":{}', '"configuration":{"delta.columnMapping.mode":"name"}')
    )
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("marker", "name"), [(".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_other_tables_are_refused_by_name(marker, name, log, tmp_path):
    for file in (tmp_path / marker, tmp_path / "data/a.parquet"):
        file.parent.mkdir()
        log.to_parquet(file)
    for data in (tmp_path, tmp_path / "data", tmp_path / "data/*"):
        with pytest.raises(InputError, match=name):
            read(data)


def test_a_jobs_folder_gives_its_finished_parts(log, tmp_path):
    (tmp_path / "_temporary/0").mkdir(parents=True)
    for name in ("part-1-tid-7-a.csv", "part-2-tid-8-b.csv", "_temporary/0/part-3.csv"):
        log.to_csv(tmp_path / name)
    for name in ("_SUCCESS", "_started_7", "_committed_7", "_started_8", "part-0.csv", ".part-1.crc", "q.csv.metadata"):
        (tmp_path / name).touch()
    (tmp_path / "part-4.csv.gz").write_bytes(gzip.compress(b""))
    for data in (tmp_path, tmp_path / "*", tmp_path / "**/*.csv", sorted(tmp_path.iterdir())):
        assert rows_in(data) == len(log)
    assert len(expand([tmp_path / "_temporary/*/*"])) == 1


def test_parquet_without_an_extension_or_its_index(log, tmp_path):
    log.assign(**{"__null_dask_index__": log.index, "Unnamed: 0": log.index}).to_parquet(tmp_path / "20260301_0f3a")
    assert [column.name for column in read(tmp_path)[0].columns] == ["ad", "site", "price", "visits"]


@pytest.mark.parametrize("title", ['55" screen', '55", black', 'a "b" \\ c', "ends in \\"])
@pytest.mark.parametrize("spark", [False, True])
def test_quotes_escaped_in_either_way(title, spark, tmp_path):
    cell = title.replace("\\", "\\\\").replace('"', '\\"') if spark else title.replace('"', '""')
    cell = title if spark and '"' not in title else f'"{cell}"'
    found = read(written(tmp_path, f"title,click\n{cell},1\nhat,0\n"))[1]
    assert np.array_equal(found.keys, read({"title": [title, "hat"], "click": [1, 0]})[1].keys)


@pytest.mark.parametrize("by_spark", [False, True])
def test_int96_is_an_instant_unless_arrow_wrote_it(by_spark, tmp_path):
    table = pa.table({"time": pa.array([1_800_000_000], pa.timestamp("s")), "click": [1]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=not by_spark)
    time = read(tmp_path / "a.parquet", time="time", timezone="America/New_York")[1].time
    assert time[0] - 1_800_000_000 == (0 if by_spark else 5 * 3600)


def test_a_model_of_format_1_keeps_its_reading_rules(tmp_path):
    text = "".join(f"{1 if n % 2 else -1} |f :{n % 2 + 1} :{2 - n % 2}\n" for n in range(400))
    model = clickleaf.train(path := written(tmp_path, text, "a.vw"), recipe="online")
    assert np.ptp(model.predict(path)) > 0.5
    model.schema.rules = 1
    assert np.ptp(model.predict(path)) < 1e-6  # under which all unnamed features were one


@pytest.mark.parametrize(
    ("name", "text"), [("part.csv", "day,click\n2026-01-05,1\n"), ("0f3a", '{"day":"2026-01-05","click":1}\n')]
)
def test_folders_that_divide_a_text_log_are_columns(name, text, tmp_path):
    for region in ("EU", "NA"):
        (tmp_path / f"run=1/region={region}").mkdir(parents=True)
        written(tmp_path / f"run=1/region={region}", text, name)
    schema, batch = read(tmp_path)
    assert [(column.name, column.na_is_value) for column in schema.columns] == [("region", True)]
    assert batch.keys[0, 0] != batch.keys[0, 1]
