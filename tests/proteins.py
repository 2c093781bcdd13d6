"""Generated proteins: helices, and strands that fold back, which a tiny network soon tells apart."""

import numpy as np

NAMES = ["ALA", "GLY", "LEU", "LYS", "VAL", "GLU"]


def trace(shape, residues, generator):
    steps = np.arange(residues)
    if shape == "helix":
        points = [2.3 * np.cos(1.745 * steps), 2.3 * np.sin(1.745 * steps), 1.5 * steps]
    else:
        row, along = np.divmod(steps, 7)
        points = [3.3 * np.where(row % 2, 6 - along, along), 4.8 * row, 0.9 * (-1) ** steps]
    return np.stack(points, axis=1) + 0.2 * generator.normal(size=(residues, 3))


def write_protein(path, shape="helix", residues=20, seed=0):
    generator = np.random.default_rng(seed)
    rows = zip(trace(shape, residues, generator), generator.choice(NAMES, residues), strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join(
            f"ATOM  {n:5d}  CA  {name} A{n:4d}    {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00           C\n"
            for n, ((x, y, z), name) in enumerate(rows, 1)
        )
    )
    return path


def labelled_folder(folder, count=30, several=False):
    """Two thirds are for training. With `several`, two labels that say nothing of the structure join the shape."""
    lines = ["file,label,split"]
    for number in range(count):
        shape, name = ("helix", "sheet")[number % 2], f"structures/p{number}.pdb"
        write_protein(folder / name, shape, 16 + number % 9, number)
        labels = [shape, *["1.1"] * (several and number % 5 < 2), *["1.10"] * (several and number % 7 < 3)]
        lines.append(f"{name},{';'.join(labels)},{(['train'] * 4 + ['valid', 'test'])[number // 2 % 6]}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder
