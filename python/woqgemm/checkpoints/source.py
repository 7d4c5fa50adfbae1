"""Where a model's files are: in a folder, or on the hub."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from woqgemm.checkpoints.gguf.names import model_file
from woqgemm.core.json_files import read_object

# The largest real ones, tokenizers and the indexes of huge mixtures of experts, are under 50 MiB.
MAX_JSON_BYTES = 256 << 20


class Source:
    """A folder, a .gguf file, `owner/model`, `owner/model/file.gguf` or `owner/model:Q4_K_M`.

    `is_ordinary` says whether transformers would find and read all files that were read so far.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        *,
        variant: str | None = None,
        subfolder: str | None = None,
        **hub: Any,
    ) -> None:
        self.name = self.location = os.fspath(name)
        self.revision, self.variant = revision, variant
        self.folder: Path | None = None
        self.gguf_name: str | None = None
        self._hub = hub | {"revision": revision or "main", "subfolder": subfolder or ""}
        self._hub_failure: BaseException | None = None
        path = Path(self.name).expanduser()
        is_gguf = path.suffix.lower() == ".gguf"
        tagged = re.fullmatch(r"(.+):([\w-]+)", self.name)
        if self.name and path.is_dir():
            self.folder, self.location = path / (subfolder or ""), str(path)
            if self.find("config.json") is None:
                self.gguf_name = self._gguf_in_folder(None)
        elif path.is_file():
            if not is_gguf:
                raise ValueError(f"{self.name} is a file; give a model's folder or a .gguf file")
            self.folder, self.gguf_name = path.parent, path.name
        elif tagged and (folder := Path(tagged[1]).expanduser()).is_dir():
            self.folder, self.location = folder / (subfolder or ""), str(folder)
            self.gguf_name = self._gguf_in_folder(tagged[2])
        elif not isinstance(name, str) or not name or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"there is no model at {self.name!r}")
        elif is_gguf:
            if len(path.parts) < 3:
                raise FileNotFoundError(
                    f"there is no file {self.name}; one on the hub is named owner/model/file.gguf"
                )
            self.location = "/".join(path.parts[:2])
            self.gguf_name = "/".join(path.parts[2:])
        elif tagged:
            self.location = tagged[1]
            self.gguf_name = self._gguf_on_hub(tagged[2])
        self.is_ordinary = self.gguf_name is None

    def hub_options(self) -> dict[str, Any]:
        """With these transformers finds the same files, all of which have been fetched."""
        return self._hub | {"variant": self.variant, "force_download": False}

    @contextlib.contextmanager
    def explaining_absence(self) -> Iterator[None]:
        """A file that is not cached while the hub fails may well exist."""
        try:
            yield
        except FileNotFoundError as error:
            if self._hub_failure is None:
                raise
            raise OSError(
                f"the hub did not give {self.name}, and it is not wholly in the cache: "
                f"{self._hub_failure}"
            ) from error

    def find(self, name: str) -> Path | None:
        """The local path of one of the model's files, downloaded if need be."""
        # The test is on the name and not on where it leads: the hub's cache is made of symlinks.
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name:
            raise ValueError(f"the file name {name!r} leads out of the model's folder")
        if self.folder is None:
            return self._download(name)
        # os.path.isfile would call a file that may not be read absent.
        try:
            if stat.S_ISREG((self.folder / name).stat().st_mode):
                return self.folder / name
        except OSError as error:
            if isinstance(error, PermissionError):
                raise
        path = next((p for p in self.local_files() if p.name.lower() == name.lower()), None)
        if path is not None:
            self.is_ordinary = False
        return path

    def local_files(self, suffix: str = "") -> list[Path]:
        paths = [] if self.folder is None else sorted(self.folder.iterdir())
        return [path for path in paths if path.name.lower().endswith(suffix) and path.is_file()]

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        values = read_object(path, most_bytes=MAX_JSON_BYTES)
        with path.open("rb") as file:
            self.is_ordinary &= json.detect_encoding(file.read(4)) == "utf-8"
        return values

    def _gguf_in_folder(self, tag: str | None) -> str | None:
        assert self.folder is not None
        # A repository keeps the parts of a large file in a folder that is named for its type.
        paths = [*self.local_files(), *(self.folder.glob("*/*.gguf") if tag else ())]
        return model_file(self.name, (str(path.relative_to(self.folder)) for path in paths), tag)

    def _gguf_on_hub(self, tag: str) -> str | None:
        """While the hub is out of reach, the files that are in the cache."""
        hub, start = self._hub, f"{self._hub['subfolder']}/".lstrip("/")
        failure: object = "local_files_only is set"
        files = None
        if not hub.get("local_files_only"):
            try:
                files = huggingface_hub.list_repo_files(
                    self.location, revision=hub["revision"], token=hub.get("token")
                )
            except Exception as error:  # those of its HTTP library too, which it has changed
                failure = error
        names = (
            name.removeprefix(start) for name in files or self._cached() if name.startswith(start)
        )
        try:
            return model_file(self.location, names, tag)
        except FileNotFoundError:
            if files is not None:
                raise
        raise OSError(f"the hub did not give {self.name}, and it is not in the cache: {failure}")

    def _cached(self) -> list[str]:
        """Asking for no file gives the cache's folder for the revision, however little it has."""
        where = {key: self._hub.get(key) for key in ("revision", "cache_dir")}
        try:
            folder = huggingface_hub.snapshot_download(
                self.location, allow_patterns=[], local_files_only=True, **where
            )
        except errors.LocalEntryNotFoundError:
            return []
        return [str(path.relative_to(folder)) for path in Path(folder).rglob("*")]

    def _download(self, name: str) -> Path | None:
        try:
            path = huggingface_hub.hf_hub_download(self.location, name, **self._hub)
        except errors.LocalEntryNotFoundError as error:
            # A mirror's plain 404 arrives this way too.
            cause = error.__cause__
            answer = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
            if answer not in (403, 404):
                self._hub_failure = self._hub_failure or (cause if answer else None)
                # Or each optional file would wait for the hub in its turn.
                self._hub |= {"local_files_only": True, "force_download": False}
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give it: {error}"
            ) from error
        return Path(path)
