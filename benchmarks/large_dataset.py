"""Time and memory of a resume in mid-epoch, on generated LMDBs of a hundred and of a million structures (4 GB)."""

import pickle
import statistics
import tempfile
from pathlib import Path

import lmdb
import torch
from timing import Cost, run_oc20
from torch_geometric.data import Data

from nnet.console import table
from nnet.datasets.atoms.oc20.generated import generate
from nnet.training.checkpointing.run_folder import RunFolder

SIZES = (100, 1_000_000)
BATCH_SIZE = 4
REPEATS = 3


def record(system: int) -> bytes:
    atoms, reference = generate(system, {})
    fields = {"atomic_numbers": atoms.numbers, "pos": atoms.positions, "cell": atoms.cell.array[None]}
    fields["force"] = atoms.get_forces(apply_constraint=False)
    tensors = {name: torch.tensor(values, dtype=torch.float32) for name, values in fields.items()}
    return pickle.dumps(Data(**tensors, y=float(atoms.get_potential_energy() - reference)))


def write(path: Path, size: int, records: list[bytes]) -> None:
    """Write an LMDB in OC20's layout, which repeats the records."""
    with lmdb.open(str(path), subdir=False, map_size=2**36, sync=False) as database:
        for first in range(0, size, 10_000):
            with database.begin(write=True) as transaction:
                for index in range(first, min(first + 10_000, size)):
                    transaction.put(str(index).encode(), records[index % len(records)])


def resume_in_the_middle(folder: RunFolder, checkpoint: dict[str, object], size: int) -> Cost:
    """Stand in for half an epoch of training by changing a checkpoint's step, which is its whole position."""
    step = size // BATCH_SIZE // 2
    for path in folder.checkpoints():
        path.unlink()
    torch.save(checkpoint | {"step": step}, folder.checkpoint_path(1, step))
    cost = run_oc20(folder.path, "--load_last", "--max_steps", step + 1, "-j", 1)
    assert torch.load(folder.checkpoints()[-1])["step"] == step + 1
    return cost


def main(scratch: Path) -> None:
    records = [record(system) for system in range(SIZES[0])]
    medians = []
    for size in SIZES:
        folder = RunFolder(scratch / str(size))
        path = scratch / f"{size}.lmdb"
        write(path, size, records)
        data = f"train={path}", f"val={scratch / f'{SIZES[0]}.lmdb'}"
        run_oc20(folder.path, *data, "size=small", f"batch_size={BATCH_SIZE}", "--max_steps", 1)
        checkpoint = torch.load(folder.checkpoints()[-1])
        costs = [resume_in_the_middle(folder, checkpoint, size) for _ in range(REPEATS)]
        medians.append([statistics.median(column) for column in zip(*costs, strict=True)])
    rows = [
        [f"{size:,}", f"{time:.1f}", f"{peak / 1e6:.0f}"] for size, (time, peak) in zip(SIZES, medians, strict=True)
    ]
    print(f"The whole command, from its start through one step and its save; the median of {REPEATS}")
    print(table([["structures", "seconds", "peak memory, MB"], *rows]))
    print(f"Memory grows by {(medians[1][1] - medians[0][1]) / (SIZES[1] - SIZES[0]):.1f} bytes a structure.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
