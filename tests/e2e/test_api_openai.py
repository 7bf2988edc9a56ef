"""Chat and text completions, through the `openai` package and on the wire."""

import json

import pytest

from support.api import (
    CHAT,
    CHAT_TOOLS,
    COMPLETIONS,
    assert_refused,
    chat_body,
    events_in,
    exchange,
    repeat_prompt,
    user,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The package on /v1/completions.
ONE_TWO = repeat_prompt("one two")


@pytest.fixture
def chat(openai_client):
    def create(*messages, **options):
        options = {"temperature": 0, "max_completion_tokens": 100} | options
        return openai_client.chat.completions.create(model="demo", messages=messages, **options)

    return create


@pytest.fixture
def complete(openai_client):
    def create(prompt, **options):
        options = {"temperature": 0} | options
        return openai_client.completions.create(model="demo", prompt=prompt, **options)

    return create


def test_models(openai_client):
    (model,) = openai_client.models.list()
    assert (model.owned_by, model.root) == ("troupe", model.id)
    assert model.max_model_len > 0
    assert openai_client.models.retrieve("demo").id == model.id


def test_a_chat_reply_fits_the_packages_types(chat):
    reply = chat(user("Repeat: ok ✅"), logprobs=True, top_logprobs=3)
    type(reply).model_validate(reply.model_dump())
    assert reply.model == "demo"
    scored = reply.choices[0].logprobs.content
    assert len(scored) == reply.usage.completion_tokens
    assert b"".join(bytes(entry.bytes) for entry in scored).decode() == "ok ✅<|im_end|>"
    for entry in scored:
        assert len(entry.top_logprobs) == 3
        assert entry.logprob == entry.top_logprobs[0].logprob


def test_samples_count_their_prompt_once(chat):
    one, three = chat(user("Repeat: one two")), chat(user("Repeat: one two"), n=3)
    assert [(each.index, each.message.content) for each in three.choices] == [
        (index, "one two") for index in range(3)
    ]
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


def test_a_seed_repeats_a_draw_and_samples_differ(complete):
    def draw(seed):
        reply = complete([5, 6], temperature=50, seed=seed, n=2, extra_body={"ignore_eos": True})
        return [choice.text for choice in reply.choices]

    first = draw(1)
    assert first == draw(1) != draw(2)
    assert first[0] != first[1]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_a_narrow_filter_makes_a_hot_draw_greedy(chat, narrow):
    reply = chat(user("Repeat: one two"), temperature=50, extra_body=narrow)
    assert reply.choices[0].message.content == "one two"


def test_a_bias_forces_a_token_until_the_penalty_outweighs_it(demo):
    def tokens(**fields):
        body = {"prompt": [5], "temperature": 0, "max_tokens": 120, "return_token_ids": True}
        reply = demo.post(COMPLETIONS, body | {"logit_bias": {"65": 100}} | fields)
        return reply["choices"][0]["token_ids"]

    assert set(tokens()) == {65}
    assert set(tokens(frequency_penalty=2)) > {65}


def test_min_tokens_and_stop_tokens(complete, demo):
    plain = demo.post(COMPLETIONS, {"prompt": ONE_TWO, "temperature": 0, "return_token_ids": True})
    ids = plain["choices"][0]["token_ids"]
    stopped = complete(ONE_TWO, extra_body={"stop_token_ids": [ids[0]]})
    assert (stopped.choices[0].matched_stop, stopped.usage.completion_tokens) == (ids[0], 1)
    assert complete(ONE_TWO, extra_body={"min_tokens": 12}).usage.completion_tokens >= 12


def test_a_batch_is_indexed_by_prompt_and_then_sample(complete, demo):
    texts = [repeat_prompt("one"), repeat_prompt("two")]
    ids = demo.post("/tokenize", {"prompt": texts})["tokens"]
    for prompts in (texts, ids):
        reply = complete(prompts, n=2)
        assert [(each.index, each.text) for each in reply.choices] == list(
            enumerate(["one", "one", "two", "two"])
        )
        assert reply.usage.prompt_tokens == sum(map(len, ids))


def test_echo_scores_as_lm_eval_reads_it(complete, demo):
    """The lists have one entry more than the prompt, even if that token ends the text."""
    ids = demo.post("/tokenize", {"prompt": ONE_TWO + "one two"})["tokens"]
    choice = complete([ids], echo=True, logprobs=1, max_tokens=1, seed=1234).choices[0]
    lists = choice.logprobs
    assert choice.text == ONE_TWO + "one two"
    assert {len(each) for each in lists.model_dump().values()} == {len(ids) + 1}
    assert (lists.token_logprobs[0], lists.top_logprobs[0]) == (None, None)
    assert lists.token_logprobs[-2] == max(lists.top_logprobs[-2].values())
    assert all(map(choice.text.startswith, lists.tokens[:-1], lists.text_offset))


def test_zero_logprobs_are_not_none(complete):
    lists = complete(ONE_TWO, logprobs=0, max_tokens=1).choices[0].logprobs
    assert (len(lists.token_logprobs), lists.top_logprobs) == (1, [{}])
    assert complete(ONE_TWO, max_tokens=1).choices[0].logprobs is None


def test_a_final_message_can_be_continued(chat):
    start = {"role": "assistant", "content": "one two"}
    reply = chat(user("Repeat: one two three"), start, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " three"


def test_a_streamed_tool_call_is_replayed_from_the_cache(openai_client, chat):
    question = user("What is the weather in Oslo and Lima?")
    with openai_client.chat.completions.stream(
        model="demo",
        messages=[question],
        tools=CHAT_TOOLS,
        temperature=0,
        stream_options={"include_usage": True},
    ) as stream:
        first = stream.get_final_completion()
    message = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls"
    assert [(call.id, json.loads(call.function.arguments)) for call in message.tool_calls] == [
        ("functions.get_weather:0", {"city": "Oslo"}),
        ("functions.get_weather:1", {"city": "Lima"}),
    ]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "18 degrees"}
        for call in message.tool_calls
    ]
    second = chat(question, message, *results, tools=CHAT_TOOLS)
    assert second.choices[0].message.content == "The tool says: 18 degrees"
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_weather"}}]
)
def test_a_forced_tool_choice(chat, choice):
    message = chat(user("Hello!"), tools=CHAT_TOOLS, tool_choice=choice).choices[0].message
    assert message.tool_calls[0].function.name == "get_weather"


def test_tool_choice_none_and_no_parallel_calls(chat):
    def calls(**options):
        reply = chat(user("What is the weather in Oslo and Lima?"), tools=CHAT_TOOLS, **options)
        return reply.choices[0].message.tool_calls or []

    assert len(calls(tool_choice="none")) == 0
    assert len(calls(parallel_tool_calls=False)) == 1


def test_the_stream_is_what_load_tools_parse(demo):
    answer = exchange(demo, CHAT, chat_body("Repeat: one two", stream=True))
    assert answer.headers["Content-Type"].startswith("text/event-stream")
    *blocks, done, rest = answer.body.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(block.startswith(b"data: {") and b"\n" not in block for block in blocks)
    chunks = events_in(answer.body)
    assert len({(chunk["id"], chunk["object"]) for chunk in chunks}) == 1
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop"]


def test_usage_in_a_stream(demo):
    body = chat_body("Repeat: one two three", return_cached_tokens_details=True)
    plain = demo.post(CHAT, body)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, details, last = demo.events(CHAT, body | {"stream_options": options})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-1] == last["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    assert details["choices"] == last["choices"] == []
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert details["sglext"]["cached_tokens_details"] == {"device": cached, "host": 0}
    assert plain["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_unknown_null_and_neutral_fields_are_accepted(demo):
    fields = {"made_up": 1, "stop": None, "n": None, "regex": "", "lora_path": None, "priority": 0}
    fields |= {"response_format": {"type": "text"}, "tools": [], "reasoning_effort": "low"}
    reply = demo.post(CHAT, chat_body("Repeat: ok", **fields))
    assert reply["choices"][0]["message"]["content"] == "ok"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        ({"messages": [user(None)]}, "messages[0].content"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0]"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"top_p": -0.1}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"n": 0}, "n"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [1]}, "stop[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"regex": "a("}, "regex"),
        ({"ebnf": "root ::= 'a'"}, "ebnf"),
        ({"guided_json": "{"}, "guided_json"),
        ({"lora_path": "adapter"}, "lora_path"),
    ],
)
def test_a_refused_chat_names_the_field(demo, fields, param):
    assert_refused(exchange(demo, CHAT, chat_body("hi", **fields)), param)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"logprobs": 1000}, "logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
    ],
)
def test_a_refused_completion_names_the_field(demo, fields, param):
    assert_refused(exchange(demo, COMPLETIONS, {"prompt": "a"} | fields), param)
