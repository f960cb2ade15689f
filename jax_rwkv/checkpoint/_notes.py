"""The notes that a saved file carries beside its tensors. Other runtimes pass over them."""

from collections.abc import Mapping

from jax_rwkv.checkpoint._tensors import BadCheckpointError

FORMAT, FORMAT_VERSION = "jax_rwkv_format", "1"
ALPHA = "lora_alpha"
MERGED = "lora_merged"  # Its float32 matrices hold a term that rounding to nearest would lose.
FOLDED = "embedding_layer_norm_fused"  # As in the Hub's fork: ln0 was applied to the embedding.
YES = "true"


def stamped(notes: Mapping[str, str]) -> Mapping[str, str]:
    """A file with nothing to note is a plain official one."""
    return {FORMAT: FORMAT_VERSION, **notes} if notes else {}


def check_format(notes: Mapping[str, str]) -> None:
    if (version := notes.get(FORMAT, FORMAT_VERSION)) != FORMAT_VERSION:
        raise BadCheckpointError(
            f"its format version is {version:.20}, and this release reads {FORMAT_VERSION}. "
            "Upgrade jax-rwkv."
        )
