"""Where Triton keeps what it compiles."""

import os
import socket
import stat
import tempfile
from pathlib import Path


def use_node_local_cache() -> None:
    """Triton's writes take no lock, so nodes that share its cache over NFS or Lustre meet stale and missing files.

    A TRITON_CACHE_DIR that the user has set is kept. The host's name keeps nodes apart where TMPDIR is shared too.
    """
    if os.environ.get("TRITON_CACHE_DIR"):
        return
    folder = Path(tempfile.gettempdir(), f"pretrain-triton-{os.getuid()}-{socket.gethostname()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
    # The cache holds code that will run, so one that another user could have written is not used.
    os.environ["TRITON_CACHE_DIR"] = str(folder) if is_private else tempfile.mkdtemp(prefix="pretrain-triton-")
