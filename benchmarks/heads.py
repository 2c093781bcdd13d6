"""What a second head gives 50 frames of another level of theory, and what replay keeps in a fine-tuning."""

import argparse
import subprocess
import sys
from pathlib import Path

import ase.io
from timing import md17_ethanol, outside_data, restart_on_one_thread

import nnet
from nnet.console import table


def train(folder: Path, *words: object) -> nnet.Model:
    """Run the shipped config at its small size, and return the last weights, so that no test set chooses them."""
    command = [sys.executable, Path(__file__).parents[1] / "main.py", "-c", "configs/custom/potential.py", "size=small"]
    command += [*words, "--cpu", "--eval_period_epoch", 0, "--load_last", "--callback_path", folder]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return nnet.load(folder)


def errors(model: nnet.Model, path: Path, head: str | None = None) -> list[str]:
    metrics = model.evaluate(nnet.datasets.Structures(path, head=head))
    return [f"{1000 * metrics[name]:.1f}" for name in ("forces_mae", "energy_per_atom_mae")]


def heads(folder: Path, seed: int) -> None:
    """Train on rMD17's ethanol and on frames of the original MD17, which another DFT code labelled."""
    revised = ase.io.read(outside_data("data/atoms/md/rmd17_ethanol/train.xyz"), ":")
    few = md17_ethanol(range(0, 1500, 30))
    ase.io.write(folder / "other.xyz", md17_ethanol(range(1600, 2000)))
    ase.io.write(folder / "alone.xyz", few)
    ase.io.write(folder / "pooled.xyz", revised + few)
    for name, frames in {"rmd17": revised, "md17": few}.items():
        for atoms in frames:
            atoms.info["head"] = name
    ase.io.write(folder / "heads.xyz", revised + few)
    rows = [["trained on", "forces, meV/Å", "energy, meV per atom"]]
    for name, epochs in {"alone": 500, "pooled": 25, "heads": 25}.items():  # about as many steps each
        data = folder / f"{name}.xyz"
        model = train(folder / f"{name}_{seed}", f"train={data}", f"val={data}", f"epochs={epochs}", "--seed", seed)
        rows.append([name, *errors(model, folder / "other.xyz", "md17")])
    print(table(rows))


def replay(folder: Path, seed: int) -> None:
    """Fine-tune a potential of silicon on boron. Every fourth boron frame is kept for the test."""
    silicon = outside_data("data/atoms/periodic/mlearn_si")
    boron = ase.io.read(outside_data("data/atoms/user_files/boron_REF_keys.xyz"), ":")
    tested = [atoms for atoms in boron if len(atoms) > 1][::4]
    ase.io.write(folder / "boron_test.xyz", tested)
    ase.io.write(folder / "boron.xyz", [atoms for atoms in boron if atoms not in tested])
    source = folder / f"silicon_{seed}"
    model = train(source, f"train={silicon}/train.xyz", f"val={silicon}/test.xyz", "epochs=10", "--seed", seed)
    rows = [["forces, meV/Å", "silicon", "boron"], ["before", errors(model, silicon / "test.xyz")[0], ""]]
    for name, words in {"without replay": [], "with replay": [f"replay={silicon}/train.xyz"]}.items():
        data = f"train={folder}/boron.xyz", f"val={folder}/boron_test.xyz", f"pretrained={source}"
        model = train(folder / f"boron_{len(words)}_{seed}", *data, *words, "--seed", seed)
        rows.append([name, errors(model, silicon / "test.xyz")[0], errors(model, folder / "boron_test.xyz")[0]])
    print(table(rows))


def main() -> None:
    parts = {part.__name__: part for part in (heads, replay)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data and the runs go")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.parts:
        folder = arguments.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        parts[name](folder, arguments.seed)


if __name__ == "__main__":
    restart_on_one_thread()
    main()
