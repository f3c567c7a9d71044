"""Training and evaluating with Hugging Face's `Trainer`, from loaders."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "this needs transformers and accelerate: pip install 'sparseloader[huggingface]'"
    ) from error

from .collators import masked_lm_inputs
from .trainer import Trainer

__all__ = ["Trainer", "masked_lm_inputs"]
