"""The transformers library, for the processors and tokenizers of a folder."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bittrue._support.extras import require

LOCAL_ONLY = {"local_files_only": True, "trust_remote_code": False}  # for every `from_pretrained`

_SWITCHING = threading.RLock()


@contextmanager
def offline_transformers(purpose: str) -> Iterator[Any]:
    """Import transformers, and keep it offline and quiet within the block.

    Some processors, such as OneFormer's, download files in spite of `local_files_only`.
    """
    constants = require("huggingface_hub.constants", "text", purpose)
    # Before 1.0, the client reads the switch only when it opens a session.
    close_sessions = getattr(require("huggingface_hub.utils", "text", purpose), "reset_sessions", lambda: None)
    with _SWITCHING:
        was_offline, silenced = constants.HF_HUB_OFFLINE, logging.root.manager.disable
        logging.disable(max(silenced, logging.WARNING))
        try:
            library = require("transformers", "text", purpose)  # first, since it may remember the switch
            constants.HF_HUB_OFFLINE = True
            close_sessions()
            with _without_bars(library.utils.logging):
                yield library
        finally:
            constants.HF_HUB_OFFLINE = was_offline
            close_sessions()
            logging.disable(silenced)


@contextmanager
def _without_bars(switches: Any) -> Iterator[None]:
    was_enabled = switches.is_progress_bar_enabled()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            switches.enable_progress_bar()
