"""Stand-ins for hosted services, each with the fields, the refusals and the `usage` that its docs describe.

Their model thinks for THINKING tokens, and answers with the question's number if it was left at least ENOUGH.
"""

import json
import re

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.remote.standin import StandIn

THINKING, ENOUGH, REPLY, PROMPT = 2000, 100, 9, 20
LEVELS = {"none": 0, "low": 50, "medium": 400, "high": THINKING}
_OPENAI_FIELDS = CompletionCreateParamsStreaming.__annotations__.keys()


class Refused(Exception):
    pass


class Service(StandIn):
    """`billed` holds the body, the thinking tokens and the response tokens of each request that was answered."""

    base, extra_fields, shows_thinking, limits_thinking = "/v1", (), True, True

    def __init__(self, **options):
        super().__init__("a company")
        self.models, self.cards, self.billed = ["thinker"], {}, []
        self.thinks_by_default, self.finish = True, "stop"
        self.scores = {}  # the log-probability of each token of "reasoning_content" and of "content", if it gives any
        assert options.keys() <= vars(self).keys()
        vars(self).update(options)
        self._fault, self.fault = self.fault, lambda path, body: self._fault(path, body) or self._answer(path, body)

    @property
    def url(self):
        return super().url + self.base

    @property
    def posts(self):
        return [body for _, body in self.requests if body is not None]

    def budget(self, body):
        raise NotImplementedError

    def usage(self, thinking, reply):
        counts = {"prompt_tokens": PROMPT, "completion_tokens": thinking + reply}
        details = {"completion_tokens_details": {"reasoning_tokens": thinking}}
        return counts | {"total_tokens": PROMPT + thinking + reply} | details

    def _answer(self, path, body):
        base = self.base.rstrip("/")
        if path == f"{base}/models" and self.models is not None:
            return 200, {"data": [{"id": name, **self.cards} for name in self.models]}, {}
        if path != f"{base}/chat/completions":
            return 404, {"error": {"message": "no such route"}}, {}
        try:
            for name in body.keys() - _OPENAI_FIELDS - set(self.extra_fields):
                raise Refused(f"Unknown parameter: '{name}'.")
            budget = self.budget(body)
        except Refused as refusal:
            return 400, {"error": {"message": str(refusal)}}, {}
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        budget = THINKING * self.thinks_by_default if budget is None else self.kept(budget)
        thinking = min(THINKING if budget is None else budget, THINKING, limit if self.limits_thinking else THINKING)
        reply = min(REPLY, limit - thinking * self.limits_thinking)
        number = re.search(r"\d+", body["messages"][-1]["content"])[0] if thinking >= ENOUGH else 0
        words = ["So", " the", " answer", " is", " \\", "boxed", "{", str(number), "}."]
        message = {"role": "assistant", "content": "".join(words[:reply])}
        if self.shows_thinking and thinking:
            message["reasoning_content"] = f"Seed{body.get('seed')}" + " hm" * (thinking - 1)
        self.billed.append((body, thinking, reply))
        finish, usage = self.finish if reply == REPLY else "length", self.usage(thinking, reply)
        head = {"id": "1", "created": 0, "model": body["model"]}
        texts = {
            "reasoning_content": re.findall(r" ?\S+", message.get("reasoning_content", "")),
            "content": words[:reply],
        }
        logprobs = {
            name: [{"token": text, "logprob": value, "top_logprobs": []} for text in texts[name]]
            for name, value in self.scores.items()
            if body.get("logprobs")
        }
        if body.get("stream"):
            return 200, _stream(head, message, finish, usage, logprobs), {"Content-Type": "text/event-stream"}
        choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": logprobs or None}
        answer = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        ChatCompletion.model_validate(answer)
        return 200, answer, {}


def _stream(head, message, finish, usage, logprobs):
    deltas = [{name: half} for name, text in message.items() if name != "role" for half in (text[:5], text[5:])]
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices += [[{"index": 0, "delta": {}, "logprobs": {name: listed}}] for name, listed in logprobs.items()]
    events = [{"choices": each} for each in (*choices, [{"index": 0, "delta": {}, "finish_reason": finish}])]
    events = [head | {"object": "chat.completion.chunk"} | each for each in (*events, {"choices": [], "usage": usage})]
    lines = [json.dumps(ChatCompletionChunk.model_validate(event).to_dict()) for event in events]
    return "".join([": keep-alive\n\n", *(f"data: {line}\n\n" for line in (*lines, "[DONE]"))]).encode()


class OpenRouter(Service):
    base, field = "/api/v1", "reasoning.max_tokens"
    extra_fields = ("reasoning", "top_k", "min_p", "repetition_penalty", "provider")

    def budget(self, body):
        reasoning = body.get("reasoning", {})
        if reasoning.keys() >= {"effort", "max_tokens"}:
            raise Refused("Only one of reasoning.effort and reasoning.max_tokens can be specified")
        if reasoning.keys() == {"enabled"}:
            return THINKING * reasoning["enabled"]
        return LEVELS[reasoning["effort"]] if "effort" in reasoning else reasoning.get("max_tokens")


class DashScope(Service):
    base, field, extra_fields = "/compatible-mode/v1", "thinking_budget", ("enable_thinking", "thinking_budget")
    limits_thinking = False

    def budget(self, body):
        if body.get("thinking_budget", 1) < 1:
            raise Refused("The thinking_budget parameter must be a positive integer")
        if body.get("enable_thinking") and not body.get("stream"):
            raise Refused("parameter.enable_thinking must be set to false for non-streaming calls")
        return body.get("thinking_budget", THINKING) if body.get("enable_thinking") else 0


class OpenAI(Service):
    field, shows_thinking = None, False

    def budget(self, body):
        if "max_tokens" in body:
            raise Refused("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        for name in body.keys() & {"temperature", "top_p", "presence_penalty", "logprobs"}:
            raise Refused(f"Unsupported parameter: '{name}' is not supported with this model.")
        if (level := body.get("reasoning_effort", "medium")) not in LEVELS:
            raise Refused("Unsupported value for this model.")
        return LEVELS[level]


class Anthropic(Service):
    base, field, extra_fields, shows_thinking = "/v1/", "thinking.budget_tokens", ("thinking",), False

    def budget(self, body):
        thinking = body.get("thinking", {"type": "disabled"})
        if thinking["type"] == "enabled" and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
            raise Refused("budget_tokens must be at least 1024, and less than max_tokens")
        return thinking["budget_tokens"] if thinking["type"] == "enabled" else 0

    def usage(self, thinking, reply):
        return super().usage(thinking, reply) | {"completion_tokens_details": None}


class AdaptiveClaude(Anthropic):
    """From Opus 4.7 on. Its list of models refuses the bearer key that its chat takes."""

    extra_fields = ("thinking", "output_config")

    def _answer(self, path, body):
        return super()._answer(path, body) if body else (401, {"error": {"message": "Invalid bearer token"}}, {})

    def budget(self, body):
        kind = body.get("thinking", {"type": "disabled"})["type"]
        if kind == "enabled":
            raise Refused(
                '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive" and '
                '"output_config.effort" to control thinking behavior.'
            )
        return LEVELS[body.get("output_config", {}).get("effort", "high")] if kind == "adaptive" else 0


class DeepSeek(Service):
    base, field, extra_fields = "/v1", None, ("thinking",)

    def budget(self, body):
        if (level := body.get("reasoning_effort", "high")) == "none":
            raise Refused("reasoning_effort: unknown variant `none`")
        return 0 if body.get("thinking") == {"type": "disabled"} else LEVELS[level]


class Gemini(Service):
    base, extra_fields, shows_thinking = "/v1beta/openai/", ("extra_body",), False
    field = "extra_body.google.thinking_config.thinking_budget"

    def budget(self, body):
        if "seed" in body:
            raise Refused('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
        if "extra_body" in body:
            return body["extra_body"]["google"]["thinking_config"]["thinking_budget"]
        return LEVELS.get(body.get("reasoning_effort"))

    def usage(self, thinking, reply):
        return {"prompt_tokens": PROMPT, "completion_tokens": reply, "total_tokens": PROMPT + thinking + reply}
