"""Hugging Face's Hub on loopback: one repository of datasets, `me/set`, which holds a folder's files."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from support import reference, stores

API, FILES, PAGE = "/api/datasets/me/set", "/datasets/me/set/resolve/main/", 1000


class _Handler(stores._FolderHandler):
    linked = None

    def answer(self, status, headers, content):
        return super().answer(status, headers | (self.linked or {}), content)

    def translate_path(self, path):
        return super().translate_path("/" + path.removeprefix(FILES))

    def served(self):
        address, top = urlsplit(self.path), self.server.folder
        path = unquote(address.path)
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.answer(401, {"Content-Length": 0, "X-Error-Code": "GatedRepo"}, b"")
        if path.startswith(FILES) and (file := top / path.removeprefix(FILES)).is_file():
            self.linked = {"X-Linked-Etag": f'"{_digest(file)}"', "X-Linked-Size": file.stat().st_size}
            return super().served()
        if path in (API, f"{API}/revision/main"):
            return self.answer(200, {"Content-Length": len(info := b'{"id": "me/set"}')}, info)
        if path.startswith(tree := f"{API}/tree/main") and (folder := top / path[len(tree) + 1 :]).is_dir():
            start, files = int(parse_qs(address.query).get("cursor", [0])[0]), sorted(folder.iterdir())
            page = json.dumps([_entry(each, top) for each in files[start : start + PAGE]]).encode()
            link = f'<{self.server.url}{address.path}?cursor={start + PAGE}>; rel="next"'
            more = link if start + PAGE < len(files) else None
            return self.answer(200, {"Content-Length": len(page), "Link": more}, page)
        return self.answer(404, {"Content-Length": 0, "X-Error-Code": "EntryNotFound"}, b"")


def _digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _entry(file, top):
    entry = {"path": file.relative_to(top).as_posix(), "oid": "1" * 40, "type": "directory"}
    if file.is_dir():
        return entry
    size = file.stat().st_size
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{_digest(file)}\nsize {size}\n"
    entry["oid"] = hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
    return entry | {
        "type": "file",
        "size": size,
        "lfs": {"oid": _digest(file), "size": size, "pointerSize": 130},
    }


class Hub(stores.Store):
    plain, token = False, None
    versions = lengths = ranges = True

    def __init__(self, folder):
        super().__init__(lambda *given: _Handler(*given, directory=folder))
        self.folder = folder

    @property
    def api_calls(self):
        return sum(path.startswith("/api/") for _, path in self.requests)


@contextmanager
def serving_hub(folder):
    """`hf://datasets/me/set` leads to it, with no token of the user's."""
    constants = reference("huggingface_hub.constants")
    folder.mkdir(exist_ok=True)
    with stores._running(Hub(folder)) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_TOKEN", "hf_dummy")
        patch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        reference("huggingface_hub").HfFileSystem.clear_instance_cache()
        yield hub
