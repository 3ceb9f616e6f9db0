"""Keys: the 64-bit numbers from which every order and draw is derived."""

import functools
import hashlib
import secrets


@functools.lru_cache(maxsize=4096)
def key_of(*parts: int | str) -> int:
    """Hash the parts together, into the range of int64. Seeds keep their meaning only while this stays."""
    text = "\x1f".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def fresh_seed() -> int:
    """A seed from the operating system, so forks differ and no global generator is touched.

    It fits a double, so it survives any JSON reader.
    """
    return secrets.randbits(53)
