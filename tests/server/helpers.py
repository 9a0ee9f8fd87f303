import time

import openai


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def chat(client, messages, *, model="demo", stream=False, **fields):
    return client.chat.completions.create(model=model, messages=messages, stream=stream, extra_body=fields)


def complete(client, prompt, *, stream=False, **fields):
    return client.completions.create(model="demo", prompt=prompt, stream=stream, extra_body=fields)


def joined(chunks, index=0):
    """The reasoning and the content of one choice of a chat stream."""
    deltas = [choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index]
    return tuple("".join(getattr(d, name, None) or "" for d in deltas) for name in ("reasoning_content", "content"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
