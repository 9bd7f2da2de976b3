"""What the keys of one COCO annotation mean, as labelling tools really write them."""

import math
from typing import Any

import msgspec

from detlib.errors import DetlibError, shortened

MAX_COORDINATE = 1e6
_NO = (None, 0, "0", "0.0", "", "false", "False", "FALSE", "no", "No")


def id_key(identifier: Any) -> Any:
    """Ids compare by value, however they are spelt: 7, 7.0 and "7" are one id. None is no id."""
    if type(identifier) is int:
        return identifier
    if isinstance(identifier, str):
        text = identifier.strip()
        is_number = text.isascii() and text.isdecimal() and len(text) < 100
        return int(text) if is_number and str(int(text)) == text else text
    return identifier if isinstance(identifier, float) and math.isfinite(identifier) else None


def attributes_of(row: dict[str, Any]) -> dict[str, Any]:
    """CVAT puts what COCO has no key for into `attributes`."""
    attributes = row.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def segmentation_of(row: dict[str, Any]) -> Any:
    value = row.get("segmentation")
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def is_set(value: Any) -> bool:
    return value not in _NO


def area_of(row: dict[str, Any]) -> float:
    """NaN if it is to be derived. Many tools write 0 for an area that they have not worked out."""
    value = row.get("area")
    area = math.nan if value in (None, "") else float(value)
    return area if 0 < area < math.inf else math.nan


def box_of(row: dict[str, Any], segmentation: Any) -> tuple[float, float, float, float]:
    """x, y, width and height; NaN if they are to come from the mask."""
    values = row.get("bbox")
    if not values and segmentation:
        return (math.nan,) * 4
    try:
        if not isinstance(values, list | tuple):
            raise TypeError
        x, y, width, height = map(float, values)
    except (TypeError, ValueError, OverflowError):
        raise DetlibError(
            f"its bbox must be [x, y, width, height], not {shortened(repr(values))}"
        ) from None
    if not (width >= 0 and height >= 0 and abs(x) + abs(y) + width + height < 4 * MAX_COORDINATE):
        raise DetlibError(f"its bbox {shortened(values)} has a negative, huge or non-finite size")
    if "attributes" in row or "rotation" in row:
        angle = row.get("rotation") or attributes_of(row).get("rotation")
        if angle and not segmentation:  # A mask is saved as it lies, and its box with it.
            return _enclosing(x, y, width, height, math.radians(float(angle)))
    return x, y, width, height


def _enclosing(
    x: float, y: float, width: float, height: float, angle: float
) -> tuple[float, float, float, float]:
    """The upright box around one that is turned about its centre."""
    if not math.isfinite(angle):
        raise DetlibError("its rotation is not a finite number of degrees")
    cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cosine + height * sine, width * sine + height * cosine
    return x + (width - across) / 2, y + (height - down) / 2, across, down
