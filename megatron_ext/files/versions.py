"""The one rule for the formats that we store: any release opens what earlier ones wrote."""

from megatron_ext.errors import UsageError


def require_known_version(found: int, newest: int, what: object) -> None:
    """`newest` is the version that this release writes, and `what` names the file."""
    if found > newest:
        raise UsageError(f"{what} was written by a newer megatron_ext. Upgrade to read it.")
