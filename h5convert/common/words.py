"""Names, sizes and counts, as people type and read them."""

import difflib
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice

from h5convert.errors import InvalidArgument

_DIGITS = re.compile(r"[0-9]+")
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgtp])(i?))?(b?)\s*", re.IGNORECASE)


def decode(raw: bytes) -> str:
    """Decode UTF-8 without losing a byte: invalid ones become surrogates, which `encode` turns back."""
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def printable(text: str) -> str:
    """Return a text with every character that a terminal would act on written as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in encode(char))


def shell_command(arguments: Iterable[str]) -> str:
    """Return a command line that a POSIX shell splits into exactly these arguments."""
    return " ".join(map(_shell_word, arguments))


def _shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    if word.endswith("\n"):  # command substitution would strip it
        return _shell_word(word[:-1]) + "$'\\n'"
    octal = "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in encode(word))
    return f"\"$(printf '{octal}')\""


def natural(name: str) -> tuple[str, str]:
    """Return a sort key for a name that puts "file2" before "file10"."""
    return _DIGITS.sub(lambda match: match[0].zfill(24), name).replace("/", "\0"), name


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that helps with a mistyped name: the closest known name, or a list of some."""
    names = list(islice(known, 5000))
    folded = {candidate.casefold(): candidate for candidate in names}
    same_end = [each for each in folded if each.rpartition("/")[2] == name.casefold()]
    if close := same_end or difflib.get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    return f"There {'are' if len(names) > 1 else 'is'} {some([repr(each) for each in names]) or 'nothing'}."


def some(names: Sequence[str], most: int = 6) -> str:
    """Join the first few names with commas, and say how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def parse_size(size: int | str, option: str) -> int:
    """Parse a size such as `256MiB`, `1.5 GB` or `64k`. As in `dd`, kB and MB are powers of 1000; K and MiB of 1024."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        value: int = round(float(number) * base ** ("kmgtp".index(prefix.lower()) + 1 if prefix else 0))
    if not match or not 0 < value < 2**60:
        raise InvalidArgument(f"{option} {size!r} is not a size. Write it like 256MiB, 1.5GB or 64k.")
    return value


def format_size(size: float) -> str:
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):
        if size < 1024:
            break
        size, unit = size / 1024, larger
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_shape(shape: Iterable[int | None]) -> str:
    return "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"


def short_path(path: str) -> str:
    """Return a path relative to the working directory, if it lies below that."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def format_factor(factor: float, decimal_below: float) -> str:
    """Write a measured factor without false precision: with one decimal if it is small, and else with two digits."""
    return f"{factor:.1f}" if factor < decimal_below else f"{float(f'{factor:.2g}'):,.0f}"
