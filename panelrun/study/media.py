"""Images and PDFs by their content: which kind some bytes are, and their size in pixels or pages."""

import io
import logging
import warnings

from panelrun.errors import InputError
from panelrun.providers.wire import Attachment, MediaType


def media_type_of(content: bytes) -> MediaType | None:
    if content.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if content.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if content.startswith(b"RIFF") and content[8:12] == b"WEBP":
        return "image/webp"
    return "application/pdf" if content.startswith(b"%PDF-") else None


def measured(content: bytes, media_type: MediaType, sha256: str) -> Attachment:
    """Raises ValueError if it cannot be read. No pixel is decoded."""
    try:
        if media_type == "application/pdf":
            return Attachment(media_type, sha256, len(content), pages=_pages(content))
        return Attachment(media_type, sha256, len(content), *_pixels(content))
    except ModuleNotFoundError:
        raise InputError('images and PDFs need an extra: pip install "panelrun[attachments]"') from None
    except Exception as error:  # a damaged file can make either library raise anything
        reason = "it is damaged" if "BytesIO" in str(error) else str(error) or type(error).__name__
        raise ValueError(f"cannot be read as {media_type} ({reason})") from None


def _pixels(content: bytes) -> tuple[int, int]:
    from PIL import Image

    with (
        warnings.catch_warnings(action="ignore"),
        Image.open(io.BytesIO(content), "r", ["PNG", "JPEG", "WEBP"]) as image,
    ):
        size = image.size
        image.verify()
    return size


def _pages(content: bytes) -> int:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every flaw that it reads past
    reader = PdfReader(io.BytesIO(content))
    if reader.is_encrypted:
        raise ValueError("it is encrypted")
    if not (pages := len(reader.pages)):
        raise ValueError("it has no page")
    return pages
