"""What a file holds, by the end of its name."""

# Formats that may not decode are listed too, so that they are named as unreadable and not passed over.
_SUFFIXES = {
    "image": "jpg jpeg jfif png webp bmp gif tif tiff pgm ppm pbm pnm jp2 avif heic heif",
    "audio": "wav flac ogg oga opus mp3 aif aiff au m4a aac wma sph",
    "text": "txt md",
}
_MODALITY_OF_SUFFIX = {f".{suffix}": modality for modality, listed in _SUFFIXES.items() for suffix in listed.split()}


def modality_of_file(name: str) -> str | None:
    """What a file holds, by its suffix."""
    return _MODALITY_OF_SUFFIX.get(name[name.rfind(".") :].lower())
