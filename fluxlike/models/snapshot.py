"""The files of one commit on the Hugging Face Hub, through the cache that Transformers shares."""

from http import HTTPStatus
from pathlib import Path

from fluxlike.runtime.environment import optional

ADAPTER_CONFIG = "adapter_config.json"


class Snapshot:
    """A repository as it was when its config was fetched, whatever is pushed later.

    A commit never changes, so the Hub is not asked about a file that the cache holds, or has
    recorded as absent.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._hub, self._name, self._revision = optional("huggingface_hub", "hub"), name, revision
        self._errors = optional("huggingface_hub.errors", "hub")
        if not hasattr(self._errors, "EntryNotFoundError"):
            raise ImportError(
                f"this needs huggingface_hub 0.25 or later, not {self._hub.__version__}: run "
                "`pip install --upgrade huggingface_hub`"
            )
        if config := self._download("config.json") or self._download(ADAPTER_CONFIG):
            self._revision = config.parent.name  # the cache has a folder for each commit

    def file(self, name: str) -> Path | None:
        """A file on this machine, or None if the commit has no such file."""
        if (known := self._in_cache(name)) is None:
            return self._download(name)
        return Path(known) if isinstance(known, str) else None

    def optional_file(self, name: str, *, insist: bool) -> Path | None:
        """`file`, for one that a model may lack. Without `insist`, no answer counts as no file."""
        if not insist and self._in_cache(name) is None and not self._answers_about(name):
            return None
        try:
            return self.file(name)
        except self._errors.LocalEntryNotFoundError as error:
            if _status(error) == HTTPStatus.FORBIDDEN:  # some mirrors' answer for no such file
                return None
            raise

    def holds(self, name: str) -> bool:
        """Whether the file is on this machine already."""
        return isinstance(self._in_cache(name), str)

    def _answers_about(self, name: str) -> bool:
        """Whether one request tells if the file exists. A download would retry for long."""
        try:
            self._hub.get_hf_file_metadata(
                self._hub.hf_hub_url(self._name, name, revision=self._revision)
            )
        except Exception as error:  # the classes are those of whichever HTTP client it uses
            return isinstance(error, self._errors.EntryNotFoundError)
        return True

    def _in_cache(self, name: str) -> object:
        """A path as text, a marker for a file that is known to be absent, or None."""
        return self._hub.try_to_load_from_cache(self._name, name, revision=self._revision)

    def _download(self, name: str) -> Path | None:
        try:
            return Path(self._hub.hf_hub_download(self._name, name, revision=self._revision))
        except self._errors.LocalEntryNotFoundError as error:
            if _status(error) == HTTPStatus.NOT_FOUND:  # from a mirror, without the Hub's headers
                return None
            raise
        except self._errors.EntryNotFoundError:
            return None


def _status(error: Exception) -> int | None:
    """The HTTP status of the response that caused an error, if there was one."""
    return getattr(getattr(error.__cause__, "response", None), "status_code", None)
