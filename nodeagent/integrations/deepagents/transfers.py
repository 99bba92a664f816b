"""Reports the failure of one file in a batch, in the words that deepagents knows. Pure."""

import contextlib
from collections.abc import Iterator

from deepagents.backends import protocol
from deepagents.backends.protocol import FileDownloadResponse, FileUploadResponse

from nodeagent.model.errors import FileAccessError, InvalidInputError, NodeagentError

_BY_ERRNO = {
    "ENOENT": protocol.FILE_NOT_FOUND,
    "EISDIR": protocol.IS_DIRECTORY,
    "ENOTDIR": protocol.INVALID_PATH,
    "ENAMETOOLONG": protocol.INVALID_PATH,
    "ELOOP": protocol.INVALID_PATH,
}


class _InvalidPathError(InvalidInputError):
    """The path is not one that deepagents' protocol allows."""


def absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise _InvalidPathError("is not an absolute path", field="path")
    return path


@contextlib.contextmanager
def noting_failure(response: FileUploadResponse | FileDownloadResponse) -> Iterator[None]:
    try:
        yield
    except _InvalidPathError:
        response.error = protocol.INVALID_PATH
    except FileAccessError:
        response.error = protocol.PERMISSION_DENIED
    except NodeagentError as error:
        response.error = _BY_ERRNO.get(error.metadata.get("errno", ""), str(error))
