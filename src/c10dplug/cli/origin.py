"""Where the running c10dplug was installed from, as a requirement that installs it again."""

from __future__ import annotations

import json
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname


@dataclass(frozen=True)
class Origin:
    requirement: str
    caveat: str | None = None
    """Why another machine may not be able to install it."""


def find_origin(distribution: metadata.Distribution) -> Origin:
    """Read the record that installers keep of a direct URL (PEP 610). Nothing secret in it is passed on."""
    name = distribution.name
    try:
        record = json.loads(distribution.read_text("direct_url.json") or "")
        parts = urlsplit(record["url"])
    except (ValueError, KeyError, TypeError):
        advice = f"{name} has no record of where it came from: give pip the same index or --find-links"
        return Origin(f"{name}=={distribution.version}", advice)

    credentials, _, host = parts.netloc.rpartition("@")
    # Over ssh the user, typically "git", is part of the address. Elsewhere a lone user is often a token.
    user = credentials.partition(":")[0] if parts.scheme == "ssh" else ""
    url = f"{parts.scheme}://{_escaped(f'{user}@{host}' if user else host, '@:[]')}{_escaped(parts.path)}"
    if vcs := record.get("vcs_info"):
        url = f"{_escaped(vcs['vcs'])}+{url}@{_escaped(vcs['commit_id'])}"
    if subdirectory := record.get("subdirectory"):
        url += f"#subdirectory={_escaped(subdirectory)}"

    caveat = None
    if parts.scheme == "file":
        path = Path(url2pathname(parts.path))
        state = "which other machines cannot reach" if path.exists() else "which is gone"
        caveat = f"{name} came from {path}, {state}: put a URL in its place in tox.ini"
    elif credentials != user or parts.query:  # A query can hold a token or a signature.
        caveat = f"the credentials or the query in the URL of {name} were left out: give pip its own, as in ~/.netrc"
    return Origin(f"{name} @ {url}", caveat)


def _escaped(text: str, safe: str = "/:+") -> str:
    """Percent-encode whatever would mean something to pip, tox or a shell."""
    return quote(text, safe=safe + "%")
