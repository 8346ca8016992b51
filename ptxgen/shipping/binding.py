"""The digests that bind a manifest to its PTX, so that neither is used beside another build's or after damage."""

import hashlib
import json
from collections.abc import Mapping

PTX_DIGEST, MANIFEST_DIGEST = "ptx_sha256", "manifest_sha256"

_BOUND = "entry target ptx_version params arguments block dynamic_shared cluster grid dependent".split()
"""The keys that a launch depends on. Released manifests were digested by this list, so it cannot change."""


def ptx_digest(ptx: str) -> str:
    """Return the SHA-256 of the text's words joined by single spaces, which ignores line endings and indentation."""
    return _sha256(" ".join(ptx.split()))


def manifest_digest(fields: Mapping[str, object]) -> str:
    """Return the SHA-256 of the manifest's keys that a launch depends on, whatever its layout and other keys."""
    return _sha256(json.dumps([fields.get(key) for key in _BOUND], sort_keys=True))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
