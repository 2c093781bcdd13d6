import http.server
import logging
import os
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported: the tests run two at a time

import ase.io
import numpy as np
import pytest
import torch
from harness import CONTEXT, PARTS, ROOT, Command, extend, run_ranks
from reference import Case
from structures import labelled_slabs, relaxations, write_lmdb

from nnet.datasets.scenes.generated import write_scene


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="let the tests see the GPUs; meant for tests/cuda")
    parser.addoption("--all-kernels", action="store_true", help="compile every network, which takes minutes each")


def pytest_configure(config):
    if config.getoption("--cuda"):
        CONTEXT.set_forkserver_preload([])  # an import may start CUDA, which a forked process then cannot use
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # bit-for-bit results are promised on a CPU


@pytest.fixture(autouse=True)
def _own_cache_and_seed(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NNET_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def without_kernels(monkeypatch):
    """Run the traced phases of a block as they are: generating their code takes minutes."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def outside():
    """The folder of real data and of the authors' outputs, which is not part of the project."""
    if not os.environ.get("NNET_TEST_DATA"):
        pytest.skip("NNET_TEST_DATA is not set, so there are no real data or reference files")
    return Path(os.environ["NNET_TEST_DATA"]).absolute()


@pytest.fixture
def recorded(request):
    """Open a recorded Equiformer case by name. Only the cases that the project does not ship need the outside data."""

    def open_case(name):
        shipped = ROOT / "tests/networks/atoms/recorded" / name
        if shipped.exists():
            return Case(shipped)
        return Case(request.getfixturevalue("outside") / "reference/equiformer" / name)

    return open_case


@pytest.fixture(scope="session")
def oc20(outside):
    return outside / "data/atoms/oc20"


@pytest.fixture(scope="session")
def slabs(tmp_path_factory):
    """A folder with 23 training and 7 validation structures: no batch size or process count divides them."""
    folder = tmp_path_factory.mktemp("slabs")
    for seed, (split, count) in enumerate({"train": 23, "val": 7}.items()):
        (folder / split).mkdir()
        ase.io.write(folder / split / "slabs.extxyz", labelled_slabs(count, seed))
    return folder


@pytest.fixture(scope="session")
def is2re(tmp_path_factory):
    """IS2RE's official layout, of generated structures: 12 to train on, and 3 in each validation and test part."""
    folder, structures = tmp_path_factory.mktemp("is2re"), relaxations(24)
    write_lmdb(folder / "10k/train/data.lmdb", structures[:12], labelled=True, sid=range(12))
    for number, part in enumerate(PARTS):
        for split in ("val", "test"):
            three = structures[12 + 3 * number :][:3]
            write_lmdb(folder / f"all/{split}_{part}/data.lmdb", three, split == "val", sid=[9, 10, 20 + number])
    return folder


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Stand in for every data host on loopback, with an empty cache. Has a `folder`, and a list of `requests`."""
    mirror = SimpleNamespace(folder=tmp_path / "served", requests=[])
    mirror.folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            mirror.requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=mirror.folder)) as loopback:
        threading.Thread(target=loopback.serve_forever, args=(0.01,)).start()
        for name in ("OC20", "QM9", "MD17", "RMD17", "PROTEINS", "CO3D"):
            monkeypatch.setenv(f"NNET_{name}_URL", f"http://127.0.0.1:{loopback.server_port}")
        monkeypatch.setenv("NNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield mirror
        loopback.shutdown()


@pytest.fixture
def cli(tmp_path):
    """Run a command line in `tmp_path`."""
    return lambda *words, cwd=tmp_path: Command(*words, cwd=cwd).wait()


@pytest.fixture
def oc20_cli(cli, slabs):
    """Run the shipped OC20 config on the slabs."""
    return lambda *words: cli("-c", "configs/oc20/equiformer.py", f"data={slabs}", "size=small", "epochs=2", *words)


TOY = '''
import torch

import nnet
from nnet.datasets.scenes.generated import write_scene


class Points(torch.utils.data.Dataset):
    """Noisy points on a plane. The noise is drawn anew at each read, as an augmentation's is."""

    def __init__(self, size, batch_size, shuffle=False):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size + shift))
        self.batch_size, self.shuffle = batch_size, shuffle

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] + 0.1 * torch.randn(3), "y": self.x[index].sum()}


class Plane(nnet.Model):
    def __init__(self, width, **training):
        super().__init__(**training)
        dropout = torch.nn.Dropout(nnet.option("dropout", 0.2))
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), dropout, torch.nn.Linear(width, 1))
        self.unused = torch.nn.Linear(2, 2)

    def forward(self, batch):
        return self.layers(batch["x"])[:, 0]

    def losses(self, batch):
        return {"error": (self(batch) - batch["y"]).square().sum()}


shift = nnet.option("shift", 0)
batch_size = nnet.option("batch_size", 4)
epochs = nnet.option("epochs", 3)
accumulated_steps = nnet.option("accumulated_steps", 1)
ema_tau = 0.9
step_log_period = 1
training_dataset = Points(21, batch_size, shuffle=True)
evaluation_dataset = Points(7, batch_size)
model = Plane(
    nnet.option("width", 8),
    optimizer=nnet.AdamW(lr=nnet.option("lr", 0.01), weight_decay=0.1),
    schedule=nnet.WarmupCosine(warmup_epochs=0.5),
    clip_norm=5.0,
)
'''


@pytest.fixture
def toy_config(tmp_path):
    """A config with its own model and data: 3 epochs of 6 steps, the last of one sample."""
    path = tmp_path / "configs/toy/plane.py"
    path.parent.mkdir(parents=True)
    path.write_text(TOY)
    return path


@pytest.fixture
def toy(cli, toy_config):
    return lambda *words, **where: cli("-c", toy_config, *words, **where)


@pytest.fixture
def toy_ranks(toy_config, tmp_path):
    """Run the toy on several processes, check that all end with `status`, and return the main one's result."""

    def run(count, *words, status=0):
        results = run_ranks(count, "-c", toy_config, *words, cwd=tmp_path)
        assert [result.status for result in results] == [status] * count, results
        return results[0]

    return run


@pytest.fixture
def gate(toy_config, tmp_path):
    """A file that the toy creates after the steps in the variable GATE. It then waits until the file is removed."""
    extend(
        toy_config,
        """
        import os, pathlib, time

        class Gate(nnet.Callback):
            def after_step(self, run):
                gate = pathlib.Path("gate")
                if run.is_main and str(run.step) in os.environ.get("GATE", "").split():
                    gate.touch()
                    while gate.exists():
                        time.sleep(0.01)

        callbacks = [Gate()]
        """,
    )
    return tmp_path / "gate"


@pytest.fixture
def toy_folder(tmp_path):
    return tmp_path / "callbacks/toy/plane"


@pytest.fixture
def theirs(outside):
    """Load a file of Implicitron's inputs, weights and outputs."""

    def load(name):
        arrays = np.load(outside / f"reference/implicitron/{name}.npz")
        return {key: torch.from_numpy(arrays[key]) for key in arrays}

    return load


@pytest.fixture(scope="session")
def balls(tmp_path_factory):
    """A small generated scene in Blender's layout. Copy it to change it."""
    folder = tmp_path_factory.mktemp("scenes") / "balls"
    write_scene(folder, {"train": 16, "val": 2, "test": 3}, 32)
    return folder


@pytest.fixture
def messages():
    """nnet's log in this process, as one `text`, with its `warnings` also in a list."""

    class Messages(logging.Handler):
        text = ""

        def emit(self, record):
            self.text += record.getMessage() + "\n"
            if record.levelno >= logging.WARNING:
                self.warnings.append(record.getMessage())

    logger, handler = logging.getLogger("nnet"), Messages()
    handler.warnings = []
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(level)
