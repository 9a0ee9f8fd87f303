"""Changes to saved checkpoints: outliers and quantisation."""

import torch
from safetensors.torch import load_file, save_file

from tests.engine import reference as ref
from tests.engine.transformers_backend import small

ALL = ref.DELTA_NETS | ref.STATEFUL_MIXTURES


def rewrite(folder, change):
    """`change(name, tensor)` gives the tensors that take its place."""
    parts = [change(*item) for item in load_file(folder / "model.safetensors").items()]
    save_file(
        {name: tensor.contiguous() for part in parts for name, tensor in part.items()}, folder / "model.safetensors"
    )


def with_outliers(name, tensor):
    if name.endswith("embed_tokens.weight"):
        tensor[:, [5, 70]] *= 200
    elif name.endswith(("in_proj_qkv.weight", "v_proj.weight")):
        tensor[::37] *= 30
    return {name: tensor}


def quantise_to_fp8(folder, block):
    """Returns the model whose weights are those that the FP8 ones stand for."""
    rounded = {}

    def to_fp8(name, weight):
        rounded[name] = weight = weight.float()
        if not name.removesuffix(".weight").endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            return {name: weight}
        grid = [-(-size // step) for size, step in zip(weight.shape[-2:], block, strict=True)]
        scales = (torch.rand(*weight.shape[:-2], *grid) / 100 + 0.002).bfloat16()
        each = torch.kron(scales.float(), torch.ones(block))[..., : weight.shape[-2], : weight.shape[-1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        rounded[name] = codes.float() * each
        return {name: codes, f"{name}_scale_inv": scales}

    rewrite(folder, to_fp8)
    stored = (folder / "model.safetensors").read_bytes()
    save_file(rounded, folder / "model.safetensors")
    reference = ref.load_reference(folder)
    reference.load_state_dict({name: tensor.clone() for name, tensor in reference.state_dict().items()}, assign=True)
    (folder / "model.safetensors").write_bytes(stored)
    small.edit(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return reference
