import pytest

import sparseloader as sl
from sparseloader.cli import main
from tests.matrices import counts


def run(path):
    with pytest.raises(SystemExit) as exited:
        main(["verify", str(path)])
    return exited.value.code


def test_names_the_damaged_file(tmp_path, capsys):
    folder = sl.convert(counts(), tmp_path / "a", obs={"n": range(60)})
    assert run(folder) == 0
    assert "OK" in capsys.readouterr().out
    whole = (folder / "obs.parquet").read_bytes()
    (folder / "obs.parquet").write_bytes(whole[:50] + bytes([whole[50] ^ 1]) + whole[51:])
    assert "obs.parquet is damaged" in run(folder)
    assert "not a store folder" in run(folder / "data.npy")
