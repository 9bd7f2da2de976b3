"""Backbones named `timm/<model>`."""

from typing import Any

from detlib.errors import DetlibError, suggest

PREFIX = "timm/"


def import_timm(name: str) -> Any:
    """The timm package, once it is known to have the model `name`."""
    try:
        import timm
    except ImportError as error:
        raise DetlibError(f"The backbone {PREFIX}{name} needs timm: pip install timm") from error
    if not timm.is_model(name) or ":" in name:
        raise DetlibError(f"timm has no model {name!r}.{suggest(name, timm.list_models())}")
    return timm


def timm_conventions(name: str) -> dict[str, Any]:
    """How the model's pretrained weights want their pixels."""
    try:
        settings = import_timm(name).get_pretrained_cfg(name)
    except RuntimeError as error:  # The tag after the dot is unknown.
        raise DetlibError(str(error)) from error
    mean, deviation = list(settings.mean), list(settings.std)
    return {"INPUT.TO_BGR255": False, "INPUT.PIXEL_MEAN": mean, "INPUT.PIXEL_STD": deviation}
