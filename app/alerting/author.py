"""Who runs the command, for a silence or a sample to name."""

import getpass


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
