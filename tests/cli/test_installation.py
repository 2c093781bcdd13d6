import os
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT, last_checkpoint


@pytest.mark.slow
def test_the_wheel_holds_only_nnet_and_its_command_trains_outside_the_checkout(slabs, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"nnet"}
    assert "nnet/py.typed" in names

    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    command = [site / "bin/nnet", "-c", "configs/oc20/equiformer.py", f"data={slabs}", "size=small", "epochs=1"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    folder = tmp_path / "callbacks/oc20/equiformer"
    assert last_checkpoint(folder)["step"] > 0
    assert str(site / "nnet/configs") in (folder / "run.json").read_text()
