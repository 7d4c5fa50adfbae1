"""Where a model's files are: in a folder, or on the hub."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from woqgemm.json_files import read_object

# The largest real ones, tokenizers and the indexes of huge mixtures of experts, are under 50 MiB.
MAX_JSON_BYTES = 256 << 20


class Source:
    """A folder, a .gguf file, `owner/model` or `owner/model/file.gguf`."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        self.revision = revision
        self.folder: Path | None = None
        self.gguf_name: str | None = None
        self._repository = self.name
        self._offline = False
        path = Path(self.name).expanduser()
        is_gguf = path.suffix.lower() == ".gguf"
        if self.name and path.is_dir():
            self.folder = path
            if self.find("config.json") is None:
                self.gguf_name = self._only_gguf()
        elif path.is_file():
            if not is_gguf:
                raise ValueError(f"{self.name} is a file; give a model's folder or a .gguf file")
            self.folder, self.gguf_name = path.parent, path.name
        elif not isinstance(name, str) or not name or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"there is no model at {self.name!r}")
        elif is_gguf:
            if len(path.parts) < 3:
                raise FileNotFoundError(
                    f"there is no file {self.name}; one on the hub is named owner/model/file.gguf"
                )
            self._repository = "/".join(path.parts[:2])
            self.gguf_name = "/".join(path.parts[2:])

    def find(self, name: str) -> Path | None:
        """The local path of one of the model's files, downloaded if need be."""
        # The test is on the name and not on where it leads: the hub's cache is made of symlinks.
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name:
            raise ValueError(f"the file name {name!r} leads out of the model's folder")
        if self.folder is None:
            return self._download(name)
        if os.path.isfile(self.folder / name):
            return self.folder / name
        return next((p for p in self.local_files() if p.name.lower() == name.lower()), None)

    def local_files(self, suffix: str = "") -> list[Path]:
        paths = [] if self.folder is None else sorted(self.folder.iterdir())
        return [path for path in paths if path.name.lower().endswith(suffix) and path.is_file()]

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else read_object(path, most_bytes=MAX_JSON_BYTES)

    def _only_gguf(self) -> str | None:
        names = [path.name for path in self.local_files(".gguf")]
        names = [name for name in names if "-of-" not in name or "-00001-of-" in name]
        if len(names) > 1:
            raise ValueError(f"{self.name} holds several GGUF files; name one: {', '.join(names)}")
        return names[0] if names else None

    def _download(self, name: str) -> Path | None:
        try:
            path = huggingface_hub.hf_hub_download(
                self._repository, name, revision=self.revision, local_files_only=self._offline
            )
        except errors.LocalEntryNotFoundError as error:
            # A mirror's plain 404 arrives this way too.
            answer = error.__cause__
            if not isinstance(answer, errors.HfHubHTTPError):
                self._offline = True  # or each optional file would wait for the hub in its turn
            elif answer.response.status_code not in (403, 404):
                raise OSError(f"the hub did not give {name} of {self.name}: {answer}") from error
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give it: {error}"
            ) from error
        return Path(path)
