"""Quantised models agree with what their formats' own libraries make of the same tensors."""

import json
import shutil

import pytest

from support.checkpoints import open_tensor
from support.formats import BF16_STEPS, DECODE_STEPS, FormatChecker, assert_fail, assert_hold
from support.servers import assert_clean, needs_gpu
from support.workers import tp_flags
from troupe_tools import numerics
from troupe_tools.models import harsh
from troupe_tools.models.harsh import QUANTISED_SHAPES
from troupe_tools.models.harsh_formats import as_f16, floats, quantise
from troupe_tools.models.model_files import write_files, write_json
from troupe_tools.server import StartError

FP8_SHAPES = [name for name, shape in QUANTISED_SHAPES.items() if shape.format.bits == 8]


def checker_of(server, shape, **options):
    return FormatChecker(server, harsh.record_path(shape), **options)


def edited(model, tmp_path, edit):
    folder = shutil.copytree(model, tmp_path / "edited")
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_tensors(model, shape, tmp_path, edit):
    """A copy of `model`, which is that harsh shape, with the tensors that `edit` returns."""
    folder = shutil.copytree(model, tmp_path / "edited")
    if quantised := QUANTISED_SHAPES.get(shape):
        tensors = quantise(harsh.make_weights(quantised.shape), quantised.format, scale_seed=0)
    else:
        tensors = harsh.make_weights(harsh.SHAPES[shape]).tensors
    write_files(folder, json.loads((folder / "config.json").read_text()), edit(tensors))
    return folder


def scores(server):
    reply = server.generate(list(range(200)), return_logprob=True, logprob_start_len=0)
    return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def weight_bytes(server):
    return server.get("/model_info")["step_cost"]["weight_bytes"]


@pytest.mark.parametrize("shape", QUANTISED_SHAPES)
def test_a_format_cold_after_hits_and_in_decode(launch, harsh_model, shape):
    server = launch(model=harsh_model(shape))
    assert_hold(*checker_of(server, shape).cold_after_hits_and_in_decode())
    assert_clean(server)


@pytest.mark.parametrize("shape", QUANTISED_SHAPES)
def test_a_format_in_decode_steps_alone(launch, harsh_model, shape):
    server = launch(*DECODE_STEPS, model=harsh_model(shape))
    assert_hold(checker_of(server, shape, bf16_steps=True).one_prompt(300))


@pytest.mark.parametrize("shape", QUANTISED_SHAPES)
def test_a_format_on_two_ranks(launch, harsh_model, shape):
    assert_hold(checker_of(launch(*tp_flags(2), model=harsh_model(shape)), shape).one_prompt())


@needs_gpu
@pytest.mark.parametrize("shape", QUANTISED_SHAPES)
def test_a_format_on_portable_kernels(launch, harsh_model, shape):
    server = launch("--portable-kernels", model=harsh_model(shape))
    assert_hold(*checker_of(server, shape, bf16_steps=True).cold_after_hits_and_in_decode())


@needs_gpu
@pytest.mark.parametrize("shape", FP8_SHAPES)
def test_small_steps_keep_their_activations_in_bf16(launch, harsh_model, shape):
    server = launch(*BF16_STEPS, model=harsh_model(shape))
    assert_hold(checker_of(server, shape, bf16_steps=True).one_prompt())


@pytest.mark.parametrize("shape", QUANTISED_SHAPES)
def test_each_check_fails_on_other_scales(launch, tmp_path, shape):
    harsh.write_model(tmp_path, QUANTISED_SHAPES[shape]._replace(scale_seed=1))
    checker = checker_of(launch(model=tmp_path), shape)
    stepping = checker_of(launch(*DECODE_STEPS, model=tmp_path), shape, bf16_steps=True)
    ranks = checker_of(launch(*tp_flags(2), model=tmp_path), shape)
    after_a_hit = checker.shared_prefix()[-1]
    assert_fail(checker.one_prompt(), after_a_hit, stepping.one_prompt(100), ranks.one_prompt(200))


def test_the_check_fails_on_zeros_that_are_one_too_low(launch, harsh_model, tmp_path):
    def as_second_version(config):
        config["quantization_config"]["checkpoint_format"] = "gptq_v2"

    folder = edited(harsh_model("harsh-gptq-zeros"), tmp_path, as_second_version)
    assert_fail(checker_of(launch(model=folder), "harsh-gptq-zeros").one_prompt())


def test_symmetric_zeros_may_be_stored_as_they_are(launch, harsh_model, tmp_path):
    def as_qwen_stores_them(tensors):
        zeros = {name: tensor for name, tensor in tensors.items() if name.endswith("qzeros")}
        assert {byte for _, _, data in zeros.values() for byte in data} == {0x77}
        return tensors | {
            name: (*kind, b"\x88" * len(data)) for name, (*kind, data) in zeros.items()
        }

    model = harsh_model("harsh-gptq")
    folder = with_tensors(model, "harsh-gptq", tmp_path, as_qwen_stores_them)
    assert scores(launch(model=folder)) == scores(launch(model=model))


def test_f16_with_stored_rotary_frequencies(launch, harsh_model, tmp_path):
    def as_older_llamas_are_saved(tensors):
        frequencies = {
            "model.layers.0.self_attn.rotary_emb.inv_freq": floats("F32", [64], [1] * 64)
        }
        return {name: as_f16(tensor) for name, tensor in tensors.items()} | frequencies

    shape = "harsh-llama"
    folder = with_tensors(harsh_model(shape), shape, tmp_path, as_older_llamas_are_saved)
    assert_hold(checker_of(launch(model=folder), shape).one_prompt())


def test_fused_fp8_experts_equal_those_stored_one_by_one(launch, harsh_model, tmp_path):
    def fuse(tensors):
        """Layer 0 whole, and of layer 1 the scales alone, as transformers saves them."""
        for layer, suffix in [(0, ""), (0, "_scale_inv"), (1, "_scale_inv")]:
            prefix = f"model.language_model.layers.{layer}.mlp.experts"
            for fused, modules in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
                names = [f"{prefix}.{e}.{m}_proj.weight{suffix}" for e in range(6) for m in modules]
                dtype, (rows, columns), _ = tensors[names[0]]
                data = b"".join(tensors.pop(name)[2] for name in names)
                extents = [6, len(modules) * rows, columns]
                tensors[f"{prefix}.{fused}_proj{suffix}"] = dtype, extents, data
        return tensors

    model = harsh_model("harsh-block-fp8")
    folder = with_tensors(model, "harsh-block-fp8", tmp_path, fuse)
    assert scores(launch(model=folder)) == scores(launch(model=model))

    def narrow(config):
        config["text_config"].update(moe_intermediate_size=224, shared_expert_intermediate_size=224)

    with pytest.raises(StartError, match="shares a block of scales"):
        launch(model=edited(folder, tmp_path / "narrow", narrow))


@pytest.mark.parametrize(
    ("shape", "file", "declared"),
    [
        ("harsh-gptq-zeros", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("harsh-awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        (
            "harsh-gptq-zeros",
            "quantize_config.json",
            {
                "bits": 4,
                "group_size": 128,
                "dynamic": {"+:.*_proj": {"group_size": 32, "sym": False}},
            },
        ),
    ],
)
def test_a_format_declared_in_a_file_of_its_own(
    launch, harsh_model, tmp_path, shape, file, declared
):
    folder = edited(harsh_model(shape), tmp_path, lambda config: config.pop("quantization_config"))
    write_json(folder / file, declared)
    assert_hold(checker_of(launch(model=folder), shape).one_prompt(300))


def test_a_module_has_the_scheme_that_its_tensors_fit(launch, harsh_model, tmp_path):
    def declare_more(config):
        groups = config["quantization_config"]["config_groups"]
        others = {
            name: QUANTISED_SHAPES[name].format.config()["config_groups"]["group_0"]
            | {"format": format}
            for name, format in [
                ("harsh-ct-fp8-channel", "float-quantized"),
                ("harsh-ct-int4", "pack-quantized"),
            ]
        }
        groups["group_0"] |= {"format": "pack-quantized", "targets": ["Linear"]}
        config["quantization_config"] |= {
            "format": "mixed-precision",
            "config_groups": others | groups,
        }

    folder = edited(harsh_model("harsh-ct-int4-zeros"), tmp_path, declare_more)
    assert_hold(checker_of(launch(model=folder), "harsh-ct-int4-zeros").one_prompt(300))


@pytest.mark.parametrize(
    ("shape", "edit", "complaint"),
    [
        ("harsh-ct-fp8-tensor", lambda c: c.pop("quantization_config"), "is F8_E4M3, but config"),
        ("harsh-awq", lambda c: c.pop("quantization_config"), "qweight is I32, but config"),
        (
            "harsh-block-fp8",
            lambda c: c["quantization_config"].pop("weight_block_size"),
            "weight_scale_inv has the shape",
        ),
        (
            "harsh-awq",
            lambda c: c["quantization_config"].update(group_size=64),
            "scales has the shape",
        ),
        (
            "harsh-gptq-zeros",
            lambda c: c["quantization_config"].update(sym=True),
            "but sym is true",
        ),
    ],
)
def test_a_scale_is_never_dropped_or_guessed(launch, harsh_model, tmp_path, shape, edit, complaint):
    with pytest.raises(StartError, match=complaint):
        launch(model=edited(harsh_model(shape), tmp_path, edit))


@pytest.mark.parametrize(
    ("shape", "suffix", "complaint"),
    [
        ("harsh-block-fp8", "gate_proj.weight_scale_inv", "is FP8, but has no weight_scale"),
        ("harsh-ct-int4-zeros", "weight_zero_point", "weight_zero_point is missing"),
        ("harsh-awq", "scales", "scales is missing"),
    ],
)
def test_a_missing_scale_is_named(launch, harsh_model, tmp_path, shape, suffix, complaint):
    def without_one(tensors):
        del tensors[next(name for name in tensors if name.endswith(suffix))]
        return tensors

    with pytest.raises(StartError, match=complaint):
        launch(model=with_tensors(harsh_model(shape), shape, tmp_path, without_one))


def test_a_scale_beside_a_wide_matrix_is_refused(launch, harsh_model, tmp_path):
    shape, stray = "harsh-ct-fp8-tensor", {"lm_head.weight_scale": floats("F32", [1], [2])}
    folder = with_tensors(harsh_model(shape), shape, tmp_path, lambda tensors: tensors | stray)
    with pytest.raises(StartError, match="weight_scale has no place"):
        launch(model=folder)


def test_reordered_inputs_are_refused(launch, harsh_model, tmp_path):
    folder = shutil.copytree(harsh_model("harsh-gptq-zeros"), tmp_path / "model")
    with open_tensor(folder, "model.layers.1.mlp.up_proj.g_idx") as (shard, _):
        shard.write(b"\1")
    with pytest.raises(StartError, match="g_idx reorders the inputs"):
        launch(model=folder)


def test_a_cut_within_a_block_of_scales_is_refused(launch, harsh_model, tmp_path):
    def narrow(config):
        config["text_config"].update(moe_intermediate_size=128, shared_expert_intermediate_size=128)

    folder = edited(harsh_model("harsh-block-fp8"), tmp_path, narrow)
    with pytest.raises(StartError, match=r"parts of 64 of its 128 inputs.*tp-size of 1 would"):
        launch(*tp_flags(2), "--load-format", "dummy", model=folder)


@pytest.mark.parametrize("shape", ["harsh-block-fp8", "harsh-ct-int4"])
def test_dummy_weights_take_the_formats_of_the_config(launch, harsh_model, tmp_path, shape):
    def ignore_as_stored(config):
        config["quantization_config"]["modules_to_not_convert"] = ["in_proj_a", "in_proj_b"]

    folder = edited(harsh_model(shape), tmp_path, ignore_as_stored)
    stored, dummy = (
        launch("--load-format", source, model=folder).get("/model_info")["step_cost"]
        for source in ("safetensors", "dummy")
    )
    assert dummy == stored


def test_rounding_to_fp8_halves_the_matrices_and_costs_little(launch, harsh_model):
    wide = launch(model=harsh_model("harsh-llama"))
    narrow = launch("--quantization", "fp8", model=harsh_model("harsh-llama"))
    head = 2 * 1024 * 256
    assert (weight_bytes(narrow) - head) / (weight_bytes(wide) - head) == pytest.approx(0.5, 0.03)
    # Rounding the weights errs like rounding the inputs, which a record has for a similar Llama.
    record = json.loads(harsh.record_path("harsh-ct-fp8-tensor").read_text())
    errors = numerics.distances(scores(wide), scores(narrow))
    assert 0 < sum(errors) / len(errors) < 2 * record["fp8_error"]["mean"]
