"""The large model's backbone, which is fetched by name on first use and then kept."""

import os
from functools import cache
from pathlib import Path

from handhold.bundle.manifest import checksum
from handhold.errors import ModelError

REPOSITORY, FILE = "facebook/dinov2-base", "model.safetensors"  # on Hugging Face; 346 MB
SHA256 = "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841"


def backbone_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HANDHOLD_CACHE") or caches / "handhold", REPOSITORY.split("/")[1])


def backbone_file() -> Path:
    """Its published weights, checked against `SHA256`."""
    return _fetched(backbone_folder() / FILE)


@cache
def _fetched(path: Path) -> Path:
    remedy = f"Put {FILE} from https://huggingface.co/{REPOSITORY} into {path.parent}, or set HANDHOLD_CACHE."
    if not path.is_file():
        from huggingface_hub import hf_hub_download  # which takes long to import

        try:
            hf_hub_download(REPOSITORY, FILE, local_dir=path.parent)
        except Exception as error:  # those of the hub, of its transports and of the disk share no other base
            raise ModelError(f"Cannot fetch the large model's backbone ({type(error).__name__}). {remedy}") from error
    if checksum(path) != SHA256:
        raise ModelError(f"{path} is damaged, or is another model. Delete it, and it is fetched again. Or: {remedy}")
    return path
