"""SGLang's native routes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.api import assert_refused, exchange, repeat_prompt, user
from support.load import ENDLESS, decoding, tokens
from support.servers import wait_until
from troupe_tools.client import generate_body

GREEDY = {"temperature": 0}
ONE_TO_FIVE = {"text": repeat_prompt("one two three four five"), "sampling_params": GREEDY}


def test_a_batch_takes_settings_for_each_prompt(demo):
    first, second = demo.post(
        "/generate",
        {
            "text": [repeat_prompt("one two three")] * 2,
            "sampling_params": [GREEDY | {"stop": " three"}, GREEDY | {"max_new_tokens": 1}],
            "rid": ["first", "second"],
        },
    )
    assert (first["text"], first["meta_info"]["id"]) == ("one two", "first")
    assert first["meta_info"]["finish_reason"] == {"type": "stop", "matched": " three"}
    assert second["meta_info"]["finish_reason"] == {"type": "length", "length": 1}
    assert len(second["output_ids"]) == second["meta_info"]["completion_tokens"] == 1


def test_what_sglangs_own_clients_send(demo):
    unset = "min_new_tokens n stop_token_ids stop_regex top_p top_k min_p regex json_schema"
    sampling = GREEDY | dict.fromkeys(unset.split()) | {"spaces_between_special_tokens": True}
    fields = {"lora_path": None, "return_routed_experts": False, "logprob_start_len": -1}
    body = demo.text("/generate", ONE_TO_FIVE | fields | {"sampling_params": sampling})
    assert '"text":"one two three four five"' in body
    assert "\n" not in body


def test_a_stream_repeats_all_output_unless_told_otherwise(serve):
    whole = serve().post("/generate", ONE_TO_FIVE)
    events = list(serve().events("/generate", ONE_TO_FIVE))
    assert (events[-1]["text"], events[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
    for event in events:
        assert whole["text"].startswith(event["text"])
        assert len(event["output_ids"]) == event["meta_info"]["completion_tokens"]
        assert (event["meta_info"]["finish_reason"] is None) == (event is not events[-1])

    events = list(serve("--incremental-streaming-output").events("/generate", ONE_TO_FIVE))
    assert "".join(event["text"] for event in events) == whole["text"]
    assert [token for event in events for token in event["output_ids"]] == whole["output_ids"]


def test_a_streamed_batch_carries_indices(demo):
    body = {"text": [repeat_prompt("one"), repeat_prompt("two")], "sampling_params": GREEDY}
    texts = {event["index"]: event["text"] for event in demo.events("/generate", body)}
    assert texts == {0: "one", 1: "two"}


def test_log_probabilities(demo):
    ids = tokens(9, "scored")
    reply = demo.generate(
        ids,
        2,
        return_logprob=True,
        logprob_start_len=4,
        top_logprobs_num=2,
        return_text_in_logprobs=True,
    )
    meta = reply["meta_info"]
    assert [entry[1] for entry in meta["input_token_logprobs"]] == ids[4:]
    assert [entry[0] is None for entry in meta["input_token_logprobs"]] == [True] + [False] * 4
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None, 2, 2, 2, 2]
    assert [entry[1] for entry in meta["output_token_logprobs"]] == reply["output_ids"]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert all(isinstance(entry[2], str) for entry in meta["output_token_logprobs"])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "input_ids"),
        ({"input_ids": []}, "input_ids"),
        ({"text": "a", "sampling_params": {"top_p": 2}}, "sampling_params.top_p"),
        (generate_body([1], -1), "sampling_params.max_new_tokens"),
        (generate_body([1], 1, {"json_schema": "{"}), "sampling_params.json_schema"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ({"text": ["a", "b"], "sampling_params": [{}, {"n": 2}]}, "sampling_params[1].n"),
        ({"text": "a", "token_ids_logprob": [1]}, "token_ids_logprob"),
        ({"text": "a", "image_data": "x"}, "image_data"),
    ],
)
def test_a_refusal_names_the_field(demo, body, param):
    assert_refused(exchange(demo, "/generate", body), param)


def test_tokenize_and_detokenize(demo):
    texts = ["ok ✅", "<|im_end|>"]
    many = demo.post("/v1/tokenize", {"prompt": texts})
    assert many["count"] == [len(many["tokens"][0]), 1]
    assert demo.post("/tokenize", {"prompt": texts[0]})["tokens"] == many["tokens"][0]
    assert demo.post("/detokenize", {"tokens": many["tokens"][0]}) == dict.fromkeys(
        ["text", "prompt"], texts[0]
    )
    kept = demo.post("/v1/detokenize", {"tokens": many["tokens"], "skip_special_tokens": False})
    assert kept["text"] == texts
    chat = demo.post("/tokenize", {"messages": [user("Repeat: ok")]})
    assert chat == demo.post("/tokenize", {"prompt": repeat_prompt("ok")})
    assert_refused(exchange(demo, "/detokenize", {"tokens": [10**7]}), "tokens")


def test_what_the_router_and_the_benchmarks_read(demo):
    server, model = demo.get("/server_info"), demo.get("/model_info")
    assert model == demo.get("/get_model_info")
    assert server.keys() == demo.get("/get_server_info").keys()
    assert model["tokenizer_path"] == model["model_path"] == server["model_path"]
    assert model["is_generation"] is True
    assert (server["tp_size"], server["dp_size"], server["disaggregation_mode"]) == (1, 1, "null")
    assert server["disable_radix_cache"] is False
    assert server["context_length"] == demo.get("/v1/models")["data"][0]["max_model_len"]
    assert demo.get("/tokenizer_info")["eos_token"]
    assert exchange(demo, "/version").status == 404
    with decoding(demo, 2):
        (load,) = demo.get("/v1/loads")["loads"]
        assert (load["num_running_reqs"], load["num_waiting_reqs"]) == (2, 0)
        assert 0 < load["token_usage"] < 1
        assert demo.get("/get_load")[0]["num_reqs"] == 2


def test_a_flush_is_refused_while_requests_run_or_waits_for_them(demo):
    with ThreadPoolExecutor() as pool:
        with decoding(demo, 1):
            patient = pool.submit(demo.text, "/flush_cache?timeout=60")
            assert exchange(demo, "/flush_cache").status == 400
            assert not patient.done()
        assert patient.result().startswith("Cache flushed.")
    assert exchange(demo, "/reset_prefix_cache", b"").status == 200
    assert_refused(exchange(demo, "/flush_cache?timeout=soon"), "timeout")


def test_abort_all(demo):
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(demo.generate, [[1], [2]], ENDLESS)
        wait_until(lambda: demo.stats()["running"] == 2, "both run")
        demo.text("/abort_request", {"abort_all": True})
        reasons = [reply["meta_info"]["finish_reason"]["type"] for reply in pending.result()]
    assert reasons == ["abort", "abort"]
