"""The bodies of OpenAI's requests. Null means the default, and a field that is not named here is ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from outrider.engine.sampling import MAX_STOPS, MAX_TOP_LOGPROBS
from outrider.server import conventions
from outrider.server.guard import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS
from outrider.text.messages import usual_role

_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # or a million bad items would make a million errors
Count = Annotated[int, Field(ge=0, lt=2**31)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def _no_attachment(kind: Any) -> Any:
    if kind in ("image_url", "input_image", "image", "input_audio", "audio_url", "video_url", "file"):
        raise ValueError(f"Only text is supported. Leave this {kind} out")
    return kind


class TextPart(Body):
    type: Annotated[
        Literal["text", "refusal", "input_text", "output_text", "thinking", "reasoning"],
        BeforeValidator(_no_attachment),
    ]
    text: str = ""
    refusal: str = ""
    thinking: str = ""


Content = str | Items[TextPart]


class CalledFunction(Body):
    name: str = ""  # A client that joins a stream wrongly loses it, and sends that call back ever after.
    arguments: Any = ""


class CalledCustom(Body):
    name: str
    input: str = ""


class OfEitherKind(Body):
    """A tool, a call or a reference, which is for a function or for a custom tool."""

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, given: Any) -> Any:
        return conventions.nested(given)

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not self.model_fields_set & {"function", "custom", "allowed_tools"}:
            raise ValueError('"function" is missing')
        return self


class ToolCall(OfEitherKind):
    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustom | None = None


class Message(Body):
    role: Annotated[Role, BeforeValidator(lambda role: usual_role(role) if isinstance(role, str) else role)]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None


class Function(Body):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class CustomGrammar(Body):
    syntax: Literal["regex"]  # A Lark grammar cannot be enforced inside the string of a call.
    definition: str


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None

    @model_validator(mode="before")
    @classmethod
    def _nested(cls, given: Any) -> Any:
        is_flat = isinstance(given, dict) and given.get("type") == "grammar" and not given.get("grammar")
        return given | {"grammar": given} if is_flat else given


class Custom(Body):
    name: Name
    description: str = ""
    format: CustomFormat = CustomFormat()


class Tool(OfEitherKind):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None


class ToolName(Body):
    name: str


class NamedTool(OfEitherKind):
    function: ToolName | None = None
    custom: ToolName | None = None

    @property
    def name(self) -> str:
        return next((named.name for named in (self.function, self.custom) if named), "")


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[NamedTool], Field(max_length=MAX_TOOLS)]


class ChosenTools(NamedTool):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class PredictedContent(Body):
    type: Literal["content"] = "content"
    content: Content


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_drafted: bool = False


class Addressed(Body):
    model: str | None = None


class Generating(Addressed):
    max_tokens: int | None = Field(None, ge=-1)  # -1 is no limit
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | Annotated[Items[str], Field(max_length=MAX_STOPS)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    prediction: PredictedContent | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    min_tokens: Count = 0
    repetition_penalty: float | None = Field(None, gt=0, le=1000)
    ignore_eos: bool = False
    stop_token_ids: Annotated[Items[Count], Field(max_length=1024)] = []
    return_token_ids: bool = False
    drafting: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _usual_generation(cls, given: Any) -> Any:
        return conventions.generation(given, cls.model_fields) if isinstance(given, dict) else given


class Conversation(Body):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="before")
    @classmethod
    def _usual_conversation(cls, given: Any) -> Any:
        return conventions.conversation(given) if isinstance(given, dict) else given


class ChatBody(Generating, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ChosenTools, BeforeValidator(conventions.tool_choice)
    ] = "auto"
    include_reasoning: bool = True
    parallel_tool_calls: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False  # the template writes them


class CompletionBody(Generating):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: bool = True


class TokenizeText(Addressed):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Addressed, Conversation):
    pass


class DetokenizeBody(Addressed):
    tokens: Items[Count]
