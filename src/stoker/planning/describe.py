"""Builds a model's layers from its config and file headers. Every shape is checked, and no matrix is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stoker.chat.gguf_tokenizer import gguf_end_ids
from stoker.chat.tokenizer import Tokenizer
from stoker.checkpoint.config import Config, end_token_ids, parse_config
from stoker.checkpoint.dense_format import with_q8_0_dense
from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.gguf.config import gguf_config, with_implied_keys
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.hub import is_on_hub
from stoker.checkpoint.identity import ModelIdentity
from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.quantisation import Quantisation, settings_of
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.rope_scaling import with_rope_scaling
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.shard import WHOLE, Shard, SplitError
from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.layers.decoder import Decoder
from stoker.models import builder_for, gguf_family_for, renamer_for
from stoker.options import MAX_RANKS, Options
from stoker.planning.mtp import with_mtp
from stoker.planning.sizes import ModelSizes
from stoker.vision.find import random_tower, tower_for_gguf, tower_in_safetensors
from stoker.vision.tower import Tower


@dataclass(frozen=True)
class ModelDescription:
    name: str  # the hub id or path that was asked for
    model: Decoder
    weights: Weights
    tokenizer: Tokenizer
    location: Location
    identity: ModelIdentity
    gguf: Metadata | None = None
    needs_download: bool = False  # the weights are still on the hub, so the model cannot be loaded yet
    mtp_files: Sequence[FileVersion] = ()  # those of its MTP head, if that is kept apart
    tower: Tower | None = None  # if the model can see

    @property
    def tower_files(self) -> Sequence[FileVersion]:
        """Those of its vision tower, if that is kept apart."""
        return self.tower.source.own_files if self.tower else ()

    def sizes(self, options: Options) -> ModelSizes:
        tower_bytes = self.tower.gpu_bytes() if self.tower and self.weights.shard.rank == 0 else 0
        return replace(ModelSizes.of(self.model, self.weights, options.kv_cache_dtype), tower_bytes=tower_bytes)

    def without_mtp(self) -> "ModelDescription":
        model = self.model.mtp.model if self.model.mtp else self.model
        return replace(self, model=model, weights=self.weights.without_mtp, mtp_files=())


def describe(name: str, options: Options, device: Device, shard: Shard = WHOLE) -> ModelDescription:
    """Builds one rank's share of the model, without downloading or loading its weights."""
    location = Location.find(name)
    if options.mmproj and not location.is_gguf:
        raise StokerError("--mmproj is for a GGUF model. A model in safetensors has its vision tower in its own files.")
    build = partial(_describe_gguf if location.is_gguf else _describe_safetensors, name, location, options, device)
    try:
        described = build(shard)
    except SplitError as error:
        sizes = ", ".join(str(ranks) for ranks in range(1, MAX_RANKS + 1) if _can_split(build, ranks))
        raise StokerError(f"--tp-size {shard.ranks} cannot split this model: {error}. These can: {sizes}.") from None
    if options.random_weights:
        return described
    paths = *map(str, location.weight_files()), *(file.path for file in (*described.mtp_files, *described.tower_files))
    return replace(described, needs_download=any(map(is_on_hub, paths)))


def _can_split(build: Callable[[Shard], ModelDescription], ranks: int) -> bool:
    try:
        build(Shard(0, ranks))
    except SplitError:
        return False
    return True


def _describe_safetensors(
    name: str, location: Location, options: Options, device: Device, shard: Shard
) -> ModelDescription:
    fields = read_json(location.config)
    build_model = builder_for(fields.get("model_type"))
    outer = parse_config(location.config, fields)
    config, rope = _with_rope_flags(own_config := _text_config(location, outer), options)
    location.fetch_small_files()
    end_ids = end_token_ids(location, config)
    if hasattr(outer, "eos_token_id"):
        end_ids |= end_token_ids(location, outer)
    tokenizer = Tokenizer(
        location.folder, config.vocab_size, end_ids, options.random_weights, options.chat_template_file
    )
    if options.random_weights:
        random = RandomSource(Quantisation.from_config(location, outer), options.random_format)
        weights = _weights(random, options, device, shard)
        inputs = {"random": options.random_format or "", "config": fields}
        identity = ModelIdentity(inputs | {"quantisation": settings_of(location.config, fields)})
        identity = _with_flags(identity, options, rope)
        described = ModelDescription(name, build_model(config, weights), weights, tokenizer, location, identity)
        if options.vision and location.folder:
            tower = random_tower(location.folder, fields, own_config, options.image_max_tokens)
            described = _with_tower(described, tower)
        return _with_head(described, fields["model_type"], config, options)
    source = SafetensorsSource(location.config, location.weight_files(), renamer_for(fields["model_type"], config))
    weights = _weights(source, options, device, shard)
    model = build_model(config, weights)
    source.refuse_unused()
    identity = ModelIdentity({"random": None, "config": fields, "quantisation": source.settings}, source.files)
    described = ModelDescription(name, model, weights, tokenizer, location, _with_flags(identity, options, rope))
    if options.vision and location.folder:
        tower = tower_in_safetensors(location.folder, fields, own_config, source, options.image_max_tokens)
        described = _with_tower(described, tower)
    return _with_head(described, fields["model_type"], config, options)


def _with_head(described: ModelDescription, model_type: str, config: Config, options: Options) -> ModelDescription:
    both = with_mtp(described.location, model_type, config, described.model, described.weights, options)
    return replace(described, model=both.model, weights=both.weights, mtp_files=both.files) if both else described


def _with_tower(described: ModelDescription, tower: Tower | None) -> ModelDescription:
    """A tower is of no use without the tokens that write an image into a prompt."""
    tokens = (tower.filler, *tower.markers) if tower else ()
    return replace(described, tower=tower) if len(described.tokenizer.ids_of(tokens)) == len(tokens) else described


def _with_rope_flags(config: Config, options: Options) -> tuple[Config, dict[str, Any]]:
    return with_rope_scaling(config, options.rope_scaling, options.rope_scale, options.yarn_orig_ctx)


def _weights(source: TensorSource, options: Options, device: Device, shard: Shard) -> Weights:
    return Weights(with_q8_0_dense(source) if options.dense_format == "q8_0" else source, device, shard)


def _with_flags(identity: ModelIdentity, options: Options, rope: dict[str, Any]) -> ModelIdentity:
    """Adds the options that change a prompt's keys and values. Unset, they leave the identity as it is."""
    dense_format = None if options.dense_format == "auto" else options.dense_format
    return identity.with_input("dense_format", dense_format).with_input("rope", rope)


def _text_config(location: Location, outer: Config) -> Config:
    """Returns the language model's config. A multimodal config nests it, but keeps `tie_word_embeddings` outside."""
    text = outer.get_text_config()
    if text is outer:
        return outer
    return parse_config(location.config, text.to_dict() | {"tie_word_embeddings": outer.tie_word_embeddings})


def _describe_gguf(name: str, location: Location, options: Options, device: Device, shard: Shard) -> ModelDescription:
    file = GgufFile.open(location.config)
    model_type, family = gguf_family_for(file.metadata)
    file, corrected_keys = with_implied_keys(file, family)
    config = gguf_config(file, model_type, family)
    source = GgufSource(file, family, config)
    config, rope = _with_rope_flags(config, options)  # the source checks the file's keys against its own config
    tensors = RandomSource(source, options.random_format) if options.random_weights else source
    weights = _weights(tensors, options, device, shard)
    model = builder_for(model_type)(config, weights)
    if options.random_weights:  # the file may still be on the hub, so only its name identifies it
        identity = ModelIdentity({"random": options.random_format or "", "files": [location.config.name]})
    else:
        source.refuse_unused()
        identity = ModelIdentity({"random": None}, file.parts)
    identity = _with_flags(identity.with_input("implied_keys", corrected_keys), options, rope)
    end_ids = gguf_end_ids(file.metadata)
    tokenizer = Tokenizer(file.metadata, config.vocab_size, end_ids, options.random_weights, options.chat_template_file)
    described = ModelDescription(name, model, weights, tokenizer, location, identity, file.metadata)
    if options.vision and not options.random_weights:
        tower = tower_for_gguf(location, model_type, file.metadata, config, options.mmproj, options.image_max_tokens)
        described = _with_tower(described, tower)
        if options.mmproj and not described.tower:
            raise StokerError(f"{location.config} has no tokens for images in its vocabulary. Leave out --mmproj.")
    return _with_head(described, model_type, config, options)
