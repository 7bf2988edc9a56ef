"""Records the logits of the harsh models' MTP heads, as transformers computes them in float32.

At each position the head guesses twice: from the true token, and then from GUESS. transformers'
own error in bfloat16 is recorded as the yardstick.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import MtpModel

from troupe_tools.models import harsh
from troupe_tools.models.harsh_dense import DRAFTING_SHAPES
from troupe_tools.models.model_files import RANKS
from troupe_tools.models.record_logprobs import load, summary, use_recurrent_rules

PROMPT_TOKENS, DECODED_TOKENS, RECORDED_LOGITS, GUESS = 1060, 48, 16, 7
YARDSTICK_POSITIONS = 6  # bfloat16 is slow on a CPU.


def make_tokens() -> list[int]:
    """Half of the decoded ones are GUESS, so that drafts are accepted at random."""
    rng = random.Random(1)
    prompt = [rng.randrange(RANKS) for _ in range(PROMPT_TOKENS)]
    return prompt + [rng.choice([GUESS, rng.randrange(RANKS)]) for _ in range(DECODED_TOKENS)]


def guesses(folder: str, dtype: torch.dtype, ids: list[int]) -> torch.Tensor:
    """[position, round, logit]"""
    model: Any = load(folder, dtype)
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel.from_pretrained(model)

    def run(outputs: torch.Tensor, following: list[int]) -> torch.Tensor:
        positions = torch.arange(1, len(following) + 1)[None]
        inputs = torch.tensor([following])
        return head.forward_layer(0, outputs[None], positions, None, input_ids=inputs)[0]

    outputs = model.get_decoder()(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
    first = run(outputs[:-1], ids[1:])
    rows = []
    for position in range(PROMPT_TOKENS, len(ids)):
        own = first[position - 1]
        second = run(torch.cat([outputs[:position], own[None]]), [*ids[1 : position + 1], GUESS])
        rows.append(torch.stack([own, second[-1]]))
    return model.lm_head(torch.stack(rows))[..., :RECORDED_LOGITS].float()


def main() -> None:
    use_recurrent_rules()
    ids = make_tokens()
    for name, shape in DRAFTING_SHAPES.items():
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            harsh.write_model(Path(folder), shape)
            exact = guesses(folder, torch.float32, ids)
            rounded = guesses(folder, torch.bfloat16, ids[: PROMPT_TOKENS + YARDSTICK_POSITIONS])
        result = {
            "source": f"transformers {transformers.__version__}, float32",
            "bf16_error": summary([(rounded - exact[:YARDSTICK_POSITIONS]).abs().flatten()]),
            "prompt_tokens": PROMPT_TOKENS,
            "guess": GUESS,
            "ids": ids,
            "logits": exact.double().round(decimals=4).tolist(),
        }
        harsh.record_path(name).write_text(json.dumps(result, separators=(",", ":")) + "\n")
        print(name, result["bf16_error"])


if __name__ == "__main__":
    main()
