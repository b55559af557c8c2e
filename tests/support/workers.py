"""What tests run on a cluster's workers, which must be able to import it."""

from services import wait_for


def use_small_pieces():
    from clickleaf.data.readers import blocks, parquet
    from clickleaf.data.storage import partition

    blocks.BLOCK_BYTES, blocks.PIECE_BYTES = 100_000, 300_000
    parquet.PARTITION_ROWS = partition.PARTITION_ROWS = 5000


def pause_before_search(folder):
    """The next training makes the file `paused`, and goes on once there is one named `resume`."""
    from clickleaf.training import pipeline

    search = pipeline.search

    def paused(*arguments):
        (folder / "paused").touch()
        wait_for((folder / "resume").exists)
        pipeline.search = search
        return search(*arguments)

    pipeline.search = paused
