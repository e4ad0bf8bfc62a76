"""The replies of real models that the canitoolcall package recorded, judged by its own checks."""

from canitoolcall import checks, fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from partywall.text.formats import FORMATS
from partywall.text.replies.reader import ReplyReader, marker_for, opened_by
from tests.support.replies import turn_of

FAMILIES = fixtures.load_families()
FORMAT_NAMES = {  # by how a variant's name begins, or else by the family
    "deepseek-v31": "deepseek_v3_1",
    "deepseek-v32": "dsml",
    "deepseek-v4": "dsml",
    "deepseek": "deepseek_v3",
    "gemma4": "gemma4",
    "glm": "glm",
    "gpt-oss": "harmony",
    "kimi-k2": "kimi_k2",
    "kimi-k3": "kimi_k3",
    "llama3": "llama3",
    "llama4": "llama4",
    "v3": "mistral_json",
    "mistral": "mistral",
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen_xml",
}

FAILING = {
    "a call that is cut or broken has been streamed already": [
        "deepseek/v3-truncated-mid-arguments",
        "deepseek/v31-truncated-mid-arguments",
        "deepseek/vllm-v3-malformed-missing-brace",
        "gpt-oss/harmony-truncated-in-arguments",
        "kimi/k26-truncated-inside-arguments",
        "llama/l3-truncated-inside-parameters",
        "llama/l4-truncated-missing-close-bracket",
        "mistral/v13think-truncated-in-arguments",
        "qwen3-hermes/bug-sglang-30480-truncated-mid-arguments",
        "qwen3-hermes/truncated-mid-arguments-no-thinking",
        "qwen3-hermes/truncated-mid-arguments-thinking",
        "qwen3-hermes/truncated-second-parallel-call",
        "qwen3-hermes/vllm-invalid-json-missing-brace",
    ],
    "the texts before and after a call are joined by one line break": [
        "gemma4/sglang-text-around-call",
        "kimi/k2i-vllm-content-after-tool-section",
        "qwen3-xml/bug-coder-text-after-call",
    ],
    "text that is no call to an offered tool stays content": [
        "gpt-oss/llamacpp-builtin-python-recipient",
        "kimi/k2i-vllm-noise-between-markers",
    ],
    "without token ids, text that spells a token can't be told from the token": [
        "gpt-oss/harmony-marker-in-reasoning",
        "kimi/k3-control-marker-text-in-value",
    ],
    "a call inside open reasoning stays reasoning": ["qwen3-xml/llamacpp-q35-call-inside-think"],
}


def parse(fixture, size):
    """The recordings hold text and no token ids, so each delimiter is found by its spelling."""
    model = FAMILIES[fixture.family].reference_for(fixture.reference_model)
    known_as = (model.variant or "", fixture.family)
    form = next(
        FORMATS[name] for known in known_as for start, name in FORMAT_NAMES.items() if known.startswith(start)
    )
    prompt = (
        model.default_generation_prompt if fixture.generation_prompt is None else fixture.generation_prompt
    )
    tools = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in fixture.tools}
    begun = opened_by(marker_for(form).feed(prompt or ""), form)
    reader, text = ReplyReader(form, tools, begun=begun), fixture.raw_output
    pieces = [piece for at in range(0, len(text), size) for piece in reader.feed(text[at : at + size])]
    turn = turn_of(pieces + reader.finish("length" if "truncated" in fixture.tags else "end_token"), str)
    calls = tuple(ParsedToolCall(*call) for call in turn.calls)
    return ParseResult(turn.content or None, turn.reasoning or None, calls)


def passes(fixture):
    seen = Observation(parse(fixture, 10**6), {f"every:{size}": parse(fixture, size) for size in (1, 2, 7)})
    rows = checks.run_checks(fixture, FAMILIES[fixture.family], seen)
    return checks.case_status(rows) in (Status.PASS, Status.SOFT_PASS)


def test_all_pass_but_those_listed():
    recorded = fixtures.load_fixtures()
    assert len(recorded) == 469
    assert {each.id for each in recorded if not passes(each)} == {
        name for names in FAILING.values() for name in names
    }
