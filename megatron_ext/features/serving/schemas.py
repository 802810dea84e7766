"""What a client may send. A field that is not here is refused, since nothing would heed it."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from megatron_ext.inference.options import SamplingOptions

MOST_ALTERNATIVES = 20

Id = Annotated[int, Field(ge=0)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]

# Clients send these values, which ask for nothing, without being told to.
_IDLE = {"logit_bias": {}, "best_of": 1, "tools": [], "store": False, "stop": ""}
_IDLE |= {"response_format": {"type": "text"}, "tool_choice": "none"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value not in (None, _IDLE.get(key))}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of a field that may be a text or a list, the complaint about what it is.
            first = min(error.errors(), key=lambda each: each["type"].endswith("_type"))
            field = str(first["loc"][0]) if first["loc"] else None
            reason = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refusal(400, f"{field or 'the body'}: {reason}.", field) from error


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False


class Generation(Body):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=32)] | Stop = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    """It names the caller for a provider's records, and asks for nothing."""

    usual_max_tokens: ClassVar[int | None] = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self) -> SamplingOptions:
        is_greedy = self.temperature < SamplingOptions.LEAST_TEMPERATURE
        return SamplingOptions(
            temperature=0 if is_greedy else self.temperature,
            top_p=self.top_p,
            top_k=self.top_k if self.top_k > 0 else None,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
        )


class Completion(Generation):
    prompt: str | list[str] | list[Id] | list[list[Id]]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None

    usual_max_tokens = 16

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, or its ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class Chat(Generation):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] | None = None


class Tokenize(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: list[Id]
