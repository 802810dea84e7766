"""The options of serve and chat. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass

from megatron_ext.arguments.options import Options, option

KEY_VARIABLE = "MEGATRON_EXT_API_KEY"


@dataclass
class ServeOptions(Options):
    """Where to listen, and how much to take on."""

    host: str = "127.0.0.1"
    """An address that other machines can reach needs an API key."""

    port: int = option(8000, at_least=0, at_most=65535)
    """0 takes any that is free."""

    api_key: str | None = None
    """What clients must send as their bearer token. MEGATRON_EXT_API_KEY keeps it out of ps."""

    served_model_name: str | None = None
    """What clients call the model. By default, what this command calls it."""

    chat_template: str | None = None
    """A file with a Jinja template, in place of the tokenizer's."""

    batch_size: int = option(16, above=0)
    """The continuations that run together."""

    max_waiting: int = option(256, at_least=0)
    """The continuations that may wait for a place. A request beyond that gets status 429."""

    max_length: int | None = option(None, above=0)
    """The most tokens in a prompt and its continuation. By default the model's, up to 4096."""

    max_request_mb: float = option(2, above=0)
    """The largest request, in millions of bytes. A larger one gets status 413."""


@dataclass
class ChatOptions(Options):
    """The conversation."""

    system: str | None = None
    """A system message."""

    chat_template: str | None = None
    """A file with a Jinja template, in place of the tokenizer's."""
