"""A real llama-server on loopback, serving the demo model written to F32 GGUF."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from thinklab.shipped import DEMO_MODEL


def write_gguf(path, *, as_llama=False):
    """`as_llama` leaves out the norms of queries and keys. That model writes nonsense, but on Ollama's older engine."""
    import gguf

    config, tokenizer, options = (
        json.loads((DEMO_MODEL / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama" if as_llama else "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)

    vocabulary, added, kinds = tokenizer["model"]["vocab"], tokenizer["added_tokens"], gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*sorted(vocabulary, key=vocabulary.get), *(token["content"] for token in added)])
    writer.add_token_types(
        [kinds.NORMAL] * len(vocabulary) + [kinds.CONTROL if t["special"] else kinds.USER_DEFINED for t in added]
    )
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_bos_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(options["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in load_file(DEMO_MODEL / "model.safetensors").items():
        if not (as_llama and name.endswith(("q_norm.weight", "k_norm.weight"))):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def llama_server(model, *flags, as_router=False):
    """Gives the server's URL. Its four slots have the demo model's whole context each."""
    port, log = free_port(), model.with_suffix(f".{time.monotonic_ns()}.log")
    source = ["--models-dir", model.parent] if as_router else ["-m", model]
    command = ["llama-server", *source, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "4"]
    command += ["-c", "4096", "-ctk", "f32", "-ctv", "f32", "-fa", "off", *flags]
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while True:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False).is_success:
                        break
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a router has a process for each model
