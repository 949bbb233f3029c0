"""Decoding and augmenting images, with pillow."""

import io
import math
from collections.abc import Sequence
from typing import Any

from numpy.random import RandomState

from launcher.data.processed.records import Attachment, RowRecord
from launcher.errors import first_line

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}
# Not all that pillow knows: it hands some formats to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
# torchvision's RandomResizedCrop.
_AREAS, _WIDEST, _CROP_TRIES = (0.08, 1.0), 4 / 3, 10


def decode_image(attachment: Attachment, record: RowRecord) -> Any:
    """Upright and in RGB, as transformers' `load_image` gives it to a served model."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    fix = "replace it, or remove the row"
    try:
        image = Image.open(io.BytesIO(attachment.data), formats=[name for name in _FORMATS if name in Image.OPEN])
        has_frames = getattr(image, "is_animated", False) and image.format != "MPO"  # A camera's preview.
        upright = ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        raise record.error(f"{attachment.name} is not an image in one of {', '.join(_FORMATS)}", fix) from None
    except Exception as error:  # Each decoder has errors of its own.
        raise record.error(f"{attachment.name} cannot be decoded: {first_line(error)}", fix) from error
    if upright.mode.startswith(("I", "F")):
        cause = f"{attachment.name} has more than 8 bits a pixel, and all values above 255 would become white"
        raise record.error(cause, "scale it to 8 bits")
    if has_frames:
        record.notes.append(("an image has several frames, of which the first is used", ""))
    if upright.has_transparency_data:
        upright = upright.convert("RGBA")
        if upright.getchannel("A").getextrema() != (255, 255):
            advice = "paste it on a background, unless the colours under it are what the model should see"
            record.notes.append(("an image's transparency is left out", advice))
    return upright if upright.mode == "RGB" else upright.convert("RGB")


def augmented(image: Any, kinds: Sequence[str], random: RandomState) -> Any:
    from PIL import ImageOps

    if "crop" in kinds:
        image = image.crop(_random_box(image.width, image.height, random))
    return ImageOps.mirror(image) if "flip" in kinds and random.random_sample() < 0.5 else image


def _random_box(width: int, height: int, random: RandomState) -> tuple[int, int, int, int]:
    for _ in range(_CROP_TRIES):
        area = width * height * random.uniform(*_AREAS)
        ratio = math.exp(random.uniform(-1, 1) * math.log(_WIDEST))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(width - across + 1), random.randint(height - down + 1)
            return left, top, left + across, top + down
    return 0, 0, width, height
