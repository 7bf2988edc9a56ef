"""Lets each format's own library say what a quantised harsh model's tensors mean.

The library reads each module, and must write the same tensors again from what it read. It needs
transformers, compressed-tensors, nvidia-modelopt, gptqmodel and autoawq, but no GPU.
nvidia-modelopt 0.49 needs a PyTorch that still has torch.jit.script.
"""

import re
from collections.abc import Callable
from types import SimpleNamespace

import torch

from troupe_tools.models.harsh_formats import Format
from troupe_tools.models.model_files import Tensor

Module = dict[str, torch.Tensor]  # By the last parts of the tensors' names.
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
}


def as_linear(weight: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.data = weight
    return linear


def through_transformers(stored: Module, format: Format) -> tuple[torch.Tensor, Module]:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**format.config()))
    scales = stored["weight_scale_inv"].float()
    weight = Fp8Dequantize(quantizer)._dequantize_one(stored["weight"], scales, torch.float32)
    written = Fp8Quantize(quantizer).convert({"m.weight": weight})
    written["m.weight_scale_inv"] = written["m.weight_scale_inv"].bfloat16()  # As Qwen ships them.
    return weight, {name.removeprefix("m."): tensor for name, tensor in written.items()}


def through_compressed_tensors(stored: Module, format: Format) -> tuple[torch.Tensor, Module]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(format.config())
    scheme = config.config_groups["group_0"]
    compressor = BaseCompressor.get_value_from_registry(config.format)
    # It would round the weights to the type of their scales.
    read = compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)
    written = compressor.compress(read, scheme)
    return read["weight"], written | {"weight_scale": written["weight_scale"].bfloat16()}


def through_modelopt(stored: Module, _: Format) -> tuple[torch.Tensor, Module]:
    from modelopt.torch.export.quant_utils import from_quantized_weight, to_quantized_weight

    scale = stored["weight_scale"]
    weight = from_quantized_weight(stored["weight"], scale, "fp8", torch.float32)
    return weight, stored | {"weight": to_quantized_weight(weight, scale, "fp8")}


def through_gptq(stored: Module, format: Format) -> tuple[torch.Tensor, Module]:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as convert

    inputs, outputs = len(stored["g_idx"]), stored["scales"].shape[1]
    layer = TorchLinear(
        bits=4,
        group_size=format.block[1],
        sym=not format.zeros,
        desc_act=False,
        in_features=inputs,
        out_features=outputs,
        bias=False,
        register_buffers=True,
    )
    layer.load_state_dict(stored)
    convert.convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
    layer.post_init()
    layer.scales = scales = layer.scales.float()
    weight = layer.dequantize_weight().T.float()
    zeros = (layer.qzeros[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    layer.pack_original(as_linear(weight), scales.T, zeros.T, stored["g_idx"])
    settings = SimpleNamespace(bits=4, pack_dtype=torch.int32)
    convert.convert_gptq_v2_to_v1_format_module(layer, settings)
    return weight, {name: getattr(layer, name) for name in stored}


def through_awq(stored: Module, format: Format) -> tuple[torch.Tensor, Module]:
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm, reverse_awq_order, unpack_awq

    values, zeros, scales = stored["qweight"], stored["qzeros"], stored["scales"].float()
    weight = dequantize_gemm(values, zeros, scales, 4, format.block[1]).T
    plain_zeros = reverse_awq_order(*unpack_awq(values, zeros, 4), 4)[1] & 15
    layer = WQLinear_GEMM.from_linear(
        as_linear(weight), 4, format.block[1], False, scales, plain_zeros
    )
    return weight, layer.state_dict()


LIBRARIES: dict[str, Callable[[Module, Format], tuple[torch.Tensor, Module]]] = {
    "transformers": through_transformers,
    "compressed-tensors": through_compressed_tensors,
    "modelopt": through_modelopt,
    "gptq": through_gptq,
    "awq": through_awq,
}


def as_bytes(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())


def dequantise(tensors: dict[str, Tensor], format: Format) -> dict[str, torch.Tensor]:
    """The float32 weight of each quantised module, by the module's name."""
    modules: dict[str, Module] = {}
    for name, (dtype, shape, data) in tensors.items():
        module, _, suffix = name.rpartition(".")
        if re.search(format.modules, module):
            flat = torch.frombuffer(bytearray(data), dtype=DTYPES[dtype])
            modules.setdefault(module, {})[suffix] = flat.view(shape)
    weights = {}
    for module, stored in modules.items():
        weights[module], written = LIBRARIES[format.library](stored, format)
        ours, theirs = (
            {name: (t.dtype, t.shape, as_bytes(t)) for name, t in each.items()}
            for each in (stored, written)
        )
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise SystemExit(f"{format.library} writes {module}.{differing[0]} otherwise")
    return weights
