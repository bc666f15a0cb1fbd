"""Finding a pretrained timm model by its name, its repository on the Hub, or its folder."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from largemargin.data import ImageFormat
from largemargin.models._backbones import timm_config

_HUB = "hf-hub:"
_FOLDER = "local-dir:"
_CONFIG = "config.json"
# Beyond this, a model was published for dense tasks. It classifies about as well at the usual size.
_LARGEST_SIDE, _USUAL_SIDE = 384, 224


@dataclass(frozen=True)
class Published:
    """A pretrained model, before its weights are fetched.

    Attributes:
        source: What ``timm.create_model`` calls it.
        name: Its architecture, one of ``timm.list_models()``.
        options: That architecture's keyword arguments.
        config: How it expects its images: timm's ``pretrained_cfg``.
    """

    source: str
    name: str
    options: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def find(cls, backbone: str) -> Self:
        """Look up a name of timm's, ``owner/name`` on the Hugging Face Hub, or a folder."""
        import timm

        folder = Path(backbone.removeprefix(_FOLDER)).expanduser()
        repository = backbone.removeprefix(_HUB)
        if timm.is_model(name := repository.removeprefix("timm/")) and "/" not in name:
            return cls(name, name.partition(".")[0], {}, vars(timm_config(name)))
        if folder.is_dir():
            return cls._described(f"{_FOLDER}{folder}", folder / _CONFIG)
        if repository.count("/") != 1 or repository.startswith((".", "/", "~", _FOLDER)):
            raise ValueError(
                f"the backbone {backbone!r} is not a folder, one of timm.list_models(), "
                "or owner/name on the Hugging Face Hub"
            )
        from huggingface_hub import hf_hub_download

        try:
            file = hf_hub_download(repository, _CONFIG)
        except Exception as error:  # The hub's client raises every kind.
            raise _unavailable(backbone, error) from error
        return cls._described(f"{_HUB}{repository}", Path(file))

    @classmethod
    def _described(cls, source: str, file: Path) -> Self:
        from timm.models import PretrainedCfg

        try:
            config = json.loads(file.read_text(encoding="utf-8-sig"))
            name, options = config["architecture"], dict(config.get("model_args") or {})
            own = vars(PretrainedCfg()) | config.get("pretrained_cfg", config)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{source.partition(':')[2]} is not a timm model, which has its weights beside "
                f"a {_CONFIG} that names an architecture ({type(error).__name__}: {error})"
            ) from error
        return cls(source, name, options, own)

    def image_format(self, size: tuple[int, int] | None = None) -> ImageFormat:
        """Return the model's own preprocessing, at its own size or another."""
        height, width = size or self.config["input_size"][1:]
        if not size and max(height, width) > _LARGEST_SIDE:
            height = width = _USUAL_SIDE
        crop = None if self.config["crop_mode"] == "squash" else min(self.config["crop_pct"], 1.0)
        bicubic = self.config["interpolation"] != "bilinear"
        return ImageFormat(3, height, width, crop=crop, bicubic=bicubic)

    def architecture(self, image_format: ImageFormat) -> dict[str, Any]:
        """Return all that `build_trunk` needs, as JSON."""
        sized = self.config["fixed_input_size"] or "img_size" in self.options
        size = {"img_size": list(image_format.shape[1:])} if sized else {}
        return {"name": self.name, "options": {**self.options, **size, "num_classes": 0}}

    def fetch(self, image_format: ImageFormat) -> nn.Module:
        """Return the model with its weights, and without its classifier."""
        import timm

        options = _checked(self.architecture(image_format))
        try:
            return timm.create_model(self.source, pretrained=True, **options)
        except Exception as error:
            raise _unavailable(self.source.removeprefix(_FOLDER), error) from error


def build_trunk(architecture: dict[str, Any]) -> nn.Module:
    """Return a `Published.architecture` with random weights. Nothing is read or downloaded."""
    import timm

    options = _checked(architecture)
    try:
        return timm.create_model(architecture["name"], **options)
    except Exception as error:
        raise ValueError(f"cannot build {architecture['name']}: {error}") from error


def _checked(architecture: dict[str, Any]) -> dict[str, Any]:
    """Return the options. They come from a file, which must not choose what else is loaded."""
    import timm

    name, options = architecture["name"], architecture["options"]
    if name not in timm.list_models():
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    loading = inspect.signature(timm.create_model).parameters
    if refused := [key for key in options if key in loading or "pretrained" in key]:
        raise ValueError(f"the options of {name} may not include {refused[0]}")
    return {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}


def _unavailable(backbone: str, error: Exception) -> ValueError:
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return ValueError(
        f"cannot fetch the weights of {backbone} ({reason or type(error).__name__}). Give "
        "--backbone a folder that holds them, or train without them with --from-scratch."
    )
