"""A stand-in server, for faults and for the engines that cannot run here. It takes only the fields that each has.

Its model thinks for THINKING tokens, `<think>` included, and answers with the question's first number if it was left
at least ENOUGH of them. Like the real engines, it starts its random stream anew with each request.
"""

import json
import random
import re
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import dropwhile

from tokenizers import Tokenizer

from thinklab.shipped import DEMO_MODEL

TOKENIZER = Tokenizer.from_file(str(DEMO_MODEL / "tokenizer.json"))
TURN, EOS, OPEN, CLOSE = map(TOKENIZER.token_to_id, ("<|im_start|>", "<|im_end|>", "<think>", "</think>"))
THINKING, ENOUGH = 120, 20
DROP, HANG = "drop", "hang"

_SAMPLING = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}
_EXTRAS = {"top_k", "min_p", "repetition_penalty", "stop_token_ids"}
_OPENAI = {"model", "prompt", "messages", "max_tokens", "seed", *_SAMPLING}
_ENGINE = {*_OPENAI, *_EXTRAS, "return_token_ids", "chat_template_kwargs", "logprobs", "top_logprobs"}
_FIELDS = {
    "vllm": {*_ENGINE, "skip_special_tokens", "thinking_token_budget"},
    "sglang": {*_ENGINE, "skip_special_tokens", "custom_params", "separate_reasoning"},
    "FastDeploy": {*_ENGINE, "reasoning_max_tokens", "response_max_tokens", "logits_processors_args", "suffix"},
    "strict": _OPENAI,
}
_NATIVE_SGLANG = {*_SAMPLING, *_EXTRAS, "max_new_tokens", "sampling_seed", "skip_special_tokens"}


def encode(text):
    return TOKENIZER.encode(text).ids


def decode(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=False)


WORDS = encode(" me work this out need what cost makes the answer is let check it")


def thought(length):
    """The first tokens of the greedy trunk."""
    return [OPEN, *(WORDS[at % len(WORDS)] for at in range(1, length))][:length]


def reply(answer):
    return [*encode(f"\n\nSo the answer is \\boxed{{{answer}}}."), EOS]


def logprob(token):
    return -(token % 50 + 1) / 100


class StandIn:
    """`fault(path, body)` may return DROP, HANG or (status, body, headers) to go in place of the answer."""

    def __init__(self, owner="vllm", **options):
        self.owner = owner
        self.models = ["org/model"]
        self.key = None
        self.context = 1024
        self.routes = {"/v1/models", "/v1/completions", "/v1/chat/completions", "/tokenize", "/generate"}
        self.routes -= {"/tokenize"} if owner == "FastDeploy" else set()
        self.gives_ids = True  # False: return_token_ids is ignored
        self.gives_stop_token = True
        self.logprobs = "raw"  # or "tempered", "filtered", "logits", "ignored", "refused" or "of the response"
        self.splits = True  # a reasoning parser
        self.hides_thinking = False
        self.keeps_seed = True
        self.applies_top_k = True
        self.thinking = THINKING
        self.kept = lambda budget: budget  # the thinking tokens under a budget, or None to ignore it
        self.sentence = ""
        self.after = ""  # the start of the reply that it injects after the marker
        self.misses_close = False  # as vLLM without a parser, it injects at the budget after a natural close too
        self.default_share = None  # of max_tokens: the thinking budget where a request has none
        self.reads_suffix = True
        self.longest_request = None  # SGLang's max_req_len, where its KV cache is shorter than the context
        self.routes |= {"/server_info"} if owner == "sglang" else set()
        if owner == "library":  # Ollama lists a model's namespace as its owner
            self.routes = {
                "/v1/models",
                "/v1/completions",
                "/v1/chat/completions",
                "/api/version",
                "/api/generate",
                "/api/ps",
            }
        self.tokenize = encode
        self.fault = lambda path, body: None
        assert options.keys() <= vars(self).keys()
        vars(self).update(options)
        self.requests, self.headers = [], []
        self.port = self.active = self.most_active = 0
        self._lock, self._sockets = threading.Lock(), set()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.standin, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def kill(self):
        """As a kill would: the port closes, and so does every connection, answered or not."""
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def bodies(self, path="/v1/completions"):
        return [body for asked, body in self.requests if asked == path]

    def answer(self, path, body):
        if path not in self.routes:
            return 404, {"detail": "Not Found"}
        if path == "/v1/models":
            cards = [{"id": name, "owned_by": self.owner} for name in self.models]
            cards = cards if self.owner == "library" else [card | {"max_model_len": self.context} for card in cards]
            return 200, {"object": "list", "data": cards}
        if path == "/tokenize":
            return 200, {"tokens": self.tokenize(body["prompt"])}
        if path == "/server_info":
            return 200, {"max_req_input_len": (self.longest_request or self.context - 1) - 5}
        if self.owner == "library":
            return self._ollama(path, body)
        fields, known = body, _FIELDS.get(self.owner, body.keys())
        if path == "/generate":
            fields, known = body["sampling_params"], _NATIVE_SGLANG
        if unknown := fields.keys() - known:
            return 400, {"error": {"message": f"unknown fields {sorted(unknown)}"}}
        if self.owner == "sglang" and fields.get("top_k") == 0:
            return 400, {"error": {"message": "top_k must be -1 or at least 1"}}
        if self.logprobs == "refused" and body.get("logprobs"):
            return 400, {"error": {"message": "Logprobs is disabled, please enable it in startup config."}}
        return {"/v1/completions": self._complete, "/generate": self._native}.get(path, self._chat)(body)

    def _ollama(self, path, body):
        if path == "/api/version":
            return 200, {"version": "0.24.0"}
        if path == "/api/ps":
            loaded = self.models if self.bodies("/api/generate") else []
            return 200, {"models": [{"model": name, "context_length": self.context} for name in loaded]}
        if path == "/v1/chat/completions":
            taken = {name: value for name, value in body.items() if name in _OPENAI}
            return self._chat(
                taken | {"chat_template_kwargs": {"enable_thinking": body.get("reasoning_effort") != "none"}}
            )
        if not isinstance(body["prompt"], str):
            return 400, {"error": {"message": "the prompt must be a string"}}
        text = (
            body["prompt"]
            if body.get("raw")
            else f"<|im_start|>user\n{body['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        )
        count = len(self.tokenize(text))
        return 200, {"prompt_eval_count": count} if path == "/api/generate" else {
            "choices": [{}],
            "usage": {"prompt_tokens": count},
        }

    def _logprobs(self, tokens, fields):
        factor = {"tempered": 1 + 4 * fields["temperature"], "filtered": 0, "logits": -20}.get(self.logprobs, 1)
        return [] if self.logprobs == "ignored" else [factor * logprob(token) for token in tokens]

    def _default_budget(self, fields):
        """As FastDeploy has one for ERNIE-VL. It counts the tokens of this request alone."""
        if self.default_share and fields.get("reasoning_max_tokens") is None:
            return max(int(fields["max_tokens"] * self.default_share), 1)
        return None

    def _sample(self, ids, fields, keep=None, reply_limit=None, default=None):
        """The new tokens, and the one that stopped them if any did."""
        question, ids = decode(ids).rpartition("<|im_start|>assistant")[0], list(ids)
        turn = len(ids) - ids[::-1].index(TURN) if TURN in ids else len(ids)
        output = list(dropwhile(lambda token: token not in (OPEN, CLOSE), ids[turn:]))
        random_words = fields.get("temperature", 1) > 0 and fields.get("top_k") != 1
        if self.owner == "FastDeploy":  # it reads temperature 0 as 1, and its default sampler has no top-k
            random_words = fields.get("top_p") != 0
        random_words = random_words and fields.get("top_p", 1) > 1e-3
        stream = random.Random(fields.get("seed", fields.get("sampling_seed")) if self.keeps_seed else 0)
        new, forced, after = [], [], []
        while len(new) < fields.get("max_tokens", fields.get("max_new_tokens", 16)):
            if self.misses_close and len(output) == keep and CLOSE in output:
                forced = [*encode(self.sentence), CLOSE]
            if forced:
                token, *forced = forced
            elif CLOSE in output:
                at = output.index(CLOSE)
                number = re.search(r"\d+", question)
                rest = reply(number[0] if number and at >= ENOUGH else 0)
                done = len(output) - at - 1
                token = EOS if done - len(after) == reply_limit else rest[min(done, len(rest) - 1)]
            elif len(output) == keep or len(new) == default:
                after = encode(self.after)
                token, *forced = [*encode(self.sentence), CLOSE, *after]
            elif fields.get("temperature", 1) > 10 and not output and random_words:  # so hot that any token may come
                token = stream.choice(WORDS[: fields["top_k"]] if self.applies_top_k else WORDS)
            elif len(output) >= self.thinking:
                token = CLOSE
            else:
                token = stream.choice(WORDS) if output and random_words else thought(len(output) + 1)[-1]
            output.append(token)
            new.append(token)
            if token in (EOS, *fields.get("stop_token_ids", ())):
                return new, token
        return new, None

    def _complete(self, body):
        ids = self.tokenize(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        if len(ids) + body["max_tokens"] > self.context - (self.owner == "sglang"):
            return 400, {"error": {"message": "the request is longer than the context"}}
        if self.longest_request and len(ids) >= self.longest_request - 5:
            return 400, {"error": {"message": "the input is too long"}}
        if self.longest_request:
            body = body | {"max_tokens": min(body["max_tokens"], self.longest_request - len(ids) - 1)}
        default = self._default_budget((body.get("suffix", {}) if self.reads_suffix else {}) | body)
        tokens, stop = self._sample(ids, body, default=default)
        choice = {"text": decode(tokens), "finish_reason": "stop" if stop else "length"}
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(tokens)}
        if body.get("return_token_ids") and self.gives_ids:
            name = "completion_token_ids" if self.owner == "FastDeploy" else "token_ids"
            choice |= {name: tokens[:-1] if stop and not self.gives_stop_token else tokens, "prompt_token_ids": ids}
        if body.get("logprobs") is not None:
            choice["logprobs"] = {"token_logprobs": self._logprobs(tokens, body)}
        if self.owner == "sglang":
            choice["matched_stop"] = stop
        return 200, {"choices": [choice], "usage": usage}

    def _native(self, body):
        tokens, stop = self._sample(body["input_ids"], body["sampling_params"])
        finish = {"type": "stop", "matched": stop} if stop else {"type": "length"}
        facts = {"finish_reason": finish, "completion_tokens": len(tokens)}
        if body.get("return_logprob"):
            values = self._logprobs(tokens, body["sampling_params"])
            facts["output_token_logprobs"] = [[*pair, None] for pair in zip(values, tokens, strict=False)]
        return 200, {"output_ids": body["input_ids"][-5:] + tokens, "meta_info": facts}

    def _chat(self, body):
        turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in body["messages"])
        off = body.get("chat_template_kwargs", {}).get("enable_thinking") is False
        ids = self.tokenize(f"{turns}<|im_start|>assistant\n" + "<think>\n\n</think>\n\n" * off)
        budgets = {  # with the tokens that each engine leaves uncounted
            "vllm": [(body.get("thinking_token_budget"), 1)],
            "sglang": [(body.get("custom_params", {}).get("thinking_budget"), 0)],
            "FastDeploy": [
                (body.get("reasoning_max_tokens"), 0),
                (body.get("logits_processors_args", {}).get("thinking_budget"), 1),
            ],
        }.get(self.owner, [(body.get("reasoning_max_tokens"), 0)])
        keep = next((self.kept(budget + extra) for budget, extra in budgets if budget is not None), None)
        tokens, stop = self._sample(ids, body, keep, body.get("response_max_tokens"), self._default_budget(body))
        message = {"role": "assistant", "content": decode(tokens[:-1] if stop else tokens)}
        if self.splits and body.get("separate_reasoning", True) and not off:
            thinking, _, message["content"] = message["content"].removeprefix("<think>").partition("</think>")
            if not self.hides_thinking:
                message["reasoning" if self.owner == "vllm" else "reasoning_content"] = thinking or None
        choice = {"message": message, "finish_reason": "stop" if stop else "length"}
        if body.get("logprobs"):
            first = [*tokens, CLOSE].index(CLOSE) + 1 if self.logprobs == "of the response" else 0
            pairs = zip(tokens[first:], self._logprobs(tokens[first:], body), strict=False)
            choice["logprobs"] = {"content": [{"token": decode([t]), "logprob": value} for t, value in pairs]}
        if body.get("return_token_ids") and self.gives_ids:
            name = {"FastDeploy": "completion_token_ids", "sglang": "response_token_ids"}.get(self.owner, "token_ids")
            (message if self.owner == "FastDeploy" else choice)[name] = tokens
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(tokens)}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.standin._sockets.add(self.connection)
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        server, path = self.server.standin, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with server._lock:
            server.requests.append((path, body))
            server.headers.append({**self.headers, "target": self.path})
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        try:
            if server.key and self.headers.get("Authorization") != f"Bearer {server.key}":
                result = 401, {"error": {"message": f"{self.headers.get('Authorization')} is wrong"}}, {}
            else:
                result = server.fault(path, body) or (*server.answer(path, body), {})
            if result == HANG:
                self.rfile.read(1)  # until the client hangs up
        finally:
            with server._lock:
                server.active -= 1
        if result in (DROP, HANG):
            self.close_connection = True
            return
        status, content, headers = result
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
