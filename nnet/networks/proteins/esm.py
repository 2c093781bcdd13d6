"""ESM-2 (Lin et al. 2023) as a source of residue states, which are cached while it is frozen."""

import hashlib
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnet.errors import UserError, first_line, optional_module
from nnet.files import atomic_write, cache_folder, make_folder
from nnet.geometry.residue_graph import HIDDEN_LETTER
from nnet.networks.precision import full_precision

# The vocabulary of every ESM-2.
START, END, UNKNOWN, MASK = 0, 2, 3, 32
TOKENS = {letter: number for number, letter in enumerate("LAGVSERTIDPKQNFYMHWCXBUZO", 4)} | {HIDDEN_LETTER: MASK}
MAX_RESIDUES = 1022  # that ESM-2 was trained on at once
# What a checkpoint keeps of the model's config.json.
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
ESM_2 = {
    "vocab_size": 33,
    "pad_token_id": 1,
    "mask_token_id": MASK,
    "position_embedding_type": "rotary",
    "token_dropout": True,
    "emb_layer_norm_before": False,
    "layer_norm_eps": 1e-5,
}


def _transformers() -> Any:
    return optional_module("transformers", "ESM", "transformers")


def _unavailable(source: str, error: Exception) -> UserError:
    return UserError(
        f"{source} cannot be had as an ESM-2 ({first_line(error)}). Give a name on Hugging Face, or a folder with "
        "config.json and model.safetensors. Without a network, run --mode pass on a machine that has one."
    )


def sizes_of(source: str) -> dict[str, int]:
    transformers = _transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(_location(source), trust_remote_code=False)
    except Exception as error:  # the hub's classes have changed between versions
        raise _unavailable(source, error) from None
    if other := [name for name, value in ESM_2.items() if (getattr(config, name, None) or False) != value]:
        raise UserError(f"{source} is not an ESM-2: its {other[0]} differs. Give one, as facebook/esm2_t6_8M_UR50D is.")
    return {name: getattr(config, name) for name in SIZES}


def _location(source: str) -> str:
    return str(Path(source).expanduser()) if source.startswith("~") else source


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """The library would draw a progress bar into a job's log, and list the language model's head as unused."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


class ESM(nn.Module):
    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        transformers = _transformers()
        config = transformers.EsmConfig(**sizes, **ESM_2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        with torch.random.fork_rng(devices=[]):  # how many numbers it draws depends on the library's version
            self.model = transformers.EsmModel(config, add_pooling_layer=False)
        # What ESM-2 does not use, and constants, differ between the library's versions. Checkpoints leave them out.
        del self.model.contact_head
        self.model.embeddings.position_embeddings = None
        for module in self.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=False)
        self.writes_cache = False  # predictions only read it, or millions of them would fill the disk
        self._folder: Path | None = None

    def load_pretrained(self, source: str) -> None:
        transformers = _transformers()
        try:
            with _quiet(transformers.logging):
                trained = transformers.EsmModel.from_pretrained(
                    _location(source), add_pooling_layer=False, use_safetensors=True
                )
        except Exception as error:
            raise _unavailable(source, error) from None
        weights = trained.state_dict()
        self.load_state_dict({name: weights[name.removeprefix("model.")] for name in self.state_dict()})

    def _load_from_state_dict(self, *given: Any, **named: Any) -> None:
        self._folder = None
        super()._load_from_state_dict(*given, **named)

    def forward(self, chains: Sequence[str]) -> Tensor:
        """Return the states of the chains' residues end to end, [residues, width]. Each chain is read on its own."""
        like = next(self.parameters())
        if like.requires_grad:
            self._folder = None
            return torch.cat([self._states(chain) for chain in chains]).to(like.dtype)
        return torch.from_numpy(np.concatenate([self._cached(chain) for chain in chains])).to(like)

    def _states(self, chain: str) -> Tensor:
        """A long chain is read in windows that overlap by half, and a residue gets the mean of its windows."""
        device = next(self.parameters()).device
        numbers = [TOKENS.get(letter, UNKNOWN) for letter in chain]
        last = max(len(chain) - MAX_RESIDUES, 0)
        total: Any = 0
        counts = torch.zeros(len(chain), 1, device=device)
        for first in [*range(0, last, MAX_RESIDUES // 2), last]:
            tokens = torch.tensor([[START, *numbers[first : first + MAX_RESIDUES], END]], device=device)
            states = self.model(tokens, attention_mask=torch.ones_like(tokens)).last_hidden_state[0, 1:-1]
            total = total + nn.functional.pad(states, (0, 0, first, last - first))
            counts[first : first + MAX_RESIDUES] += 1
        return total / counts

    @torch.no_grad()
    def _cached(self, chain: str) -> np.ndarray:
        """States are rounded to 16 bits whether they come from the cache or not, so that it changes no result."""
        name = hashlib.sha256(chain.encode()).hexdigest()[:32]
        path = self._cache_folder() / name[:2] / f"{name[2:]}.npy"
        if path.exists():
            try:
                return np.load(path)
            except (ValueError, EOFError):
                raise UserError(f"{path}, a part of the cache, is damaged. Delete it, and it is made again.") from None
        with full_precision(next(self.parameters())):
            states = self._states(chain).half().numpy(force=True)
        if self.writes_cache and HIDDEN_LETTER not in chain:
            make_folder(path.parent, "Set NNET_CACHE to a folder that you can write to.")
            content = io.BytesIO()
            np.save(content, states)
            with atomic_write(path) as file:
                file.write(content.getbuffer())
        return states

    def _cache_folder(self) -> Path:
        """It is named for the weights, so that runs share it, and a tuned model has its own."""
        if self._folder is None:
            digest = hashlib.sha256()
            for _, parameter in sorted(self.named_parameters()):
                digest.update(parameter.float().numpy(force=True).tobytes())
            self._folder = cache_folder() / "proteins" / "esm" / digest.hexdigest()[:32]
        return self._folder
