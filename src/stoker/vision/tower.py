"""What a family's vision tower must provide. The processor and the modules are transformers' own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from PIL.Image import Image
from torch import Tensor, nn

from stoker.checkpoint.config import Config
from stoker.checkpoint.file_version import FileVersion

Inputs = Mapping[str, Tensor]  # one image as a tower takes it

# On a GPU, beside the activations: the largest module's weights, SmolVLM's tiles, and the workspace of cuBLAS.
_FIXED_GPU_BYTES = 128 << 20


@dataclass(frozen=True)
class Layout:
    """How one image is written in a prompt."""

    markup: str  # has one filler token for each run
    runs: Sequence[int]  # how many fillers each run has. The tower's embeddings replace theirs, in order
    grid: tuple[int, int] | None = None  # for M-RoPE: the rows and columns of its only run


@dataclass(frozen=True)
class DecoderRules:
    """How the decoder treats an image's tokens, where that differs from text."""

    rope_sections: Sequence[int] = ()  # for M-RoPE: how many frequencies follow the time, the row and the column
    rope_lookback: int = 0  # a compressed KV entry takes the RoPE position of the token this far before its last
    is_bidirectional: bool = False  # an image's tokens see each other, so no chunk may end inside one


@dataclass(frozen=True)
class TowerSource:
    """A tower as a checkpoint describes it. Nothing is read until the first image comes."""

    config: dict[str, Any]  # as in the config.json of a multimodal model
    text_config: Config
    processor: dict[str, Any]  # the image processor's published settings
    read: Callable[..., Tensor]  # takes a name in `Tower.modules` and a shape, and returns float32
    max_tokens: int | None  # of one image, if the user has set a limit
    own_files: Sequence[FileVersion] = ()  # those that the model's identity does not cover


class Tower(ABC):
    """Its methods import transformers' models when they are called, so that a server for text never does."""

    model_types: ClassVar[tuple[str, ...]]
    prefixes: ClassVar[tuple[str, ...]]  # the keys of `modules`, which a checkpoint has under "model."
    filler: ClassVar[str]  # the token whose embedding is replaced
    markers: ClassVar[tuple[str, ...]]  # the other tokens that the vocabulary must have
    absorbed: ClassVar[str] = ""  # a regex for what the template writes before text, but not before an image

    def __init__(self, source: TowerSource) -> None:
        self.source = source

    @property
    def rules(self) -> DecoderRules:
        return DecoderRules()

    def gpu_bytes(self, tokens: int | None = None) -> int:
        """Returns the GPU memory that it needs for an image of this many tokens, or else for the largest.

        The peak is in attention, which rotates in float32. A quarter is left for the gaps between torch's tensors.
        """
        config = self.vision_config
        return (
            self.patches_at_once(tokens) * (48 * config.hidden_size + 2 * config.intermediate_size) + _FIXED_GPU_BYTES
        )

    @property
    @abstractmethod
    def vision_config(self) -> Any:
        """transformers' config of the tower."""

    @abstractmethod
    def patches_at_once(self, tokens: int | None) -> int:
        """Returns how many patches a layer takes for an image of this many tokens, or else for the largest."""

    @abstractmethod
    def processor(self) -> Any:
        """Builds the image processor."""

    @abstractmethod
    def prepare(self, processor: Any, picture: Image) -> tuple[Layout, Inputs]: ...

    @abstractmethod
    def modules(self) -> nn.ModuleDict:
        """Builds the modules, without their weights."""

    @abstractmethod
    def embed(self, modules: nn.ModuleDict, inputs: Inputs) -> Tensor:
        """Returns [fillers, the decoder's hidden size]."""
