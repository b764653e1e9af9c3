import pytest

from ferrule.convert.importing import import_adapter
from ferrule.errors import InputError
from tests.weights.builders import shard_bytes


def test_no_shard_of_the_base_is_replaced(tmp_path):
    shards = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, shard in enumerate(shards):
        shard.write_bytes(shard_bytes(index, 2))
    for shard in shards:
        with pytest.raises(InputError, match="is the base model"):
            import_adapter(str(tmp_path), str(shards[0]), shard, progress=False)
