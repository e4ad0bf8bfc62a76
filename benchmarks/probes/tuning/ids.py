"""Made-up token ids with Zipf's frequencies."""

from dataclasses import replace
from itertools import accumulate, count

from benchmarks.probes.traffic import Request

VOCABULARY = range(100, 20_000)
DIGITS = range(10, 20)
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))


def text(rng, low, high=None):
    return rng.choices(VOCABULARY, cum_weights=_ZIPF, k=rng.randint(low, high or low))


def frame(rng):
    return text(rng, 20, 300), text(rng, 0, rng.choice([0, 6, 200]))


def word_sweep(rng):
    head, tail = frame(rng)
    width, repeats = rng.randint(1, 4), rng.choice([1, 1, 2])
    while True:
        yield from [Request([head + rng.sample(VOCABULARY, rng.randint(1, width)) + tail])] * repeats


def number_sweep(rng):
    head, tail = frame(rng)
    width, batch = rng.randint(3, 11), rng.choice([1, 1, 16])
    while True:
        yield Request([head + rng.choices(DIGITS, k=width) + tail for _ in range(batch)])


def growing_prefix(rng):
    head, tail = frame(rng)
    guesses = rng.choice([3, 10, 40])
    while True:
        for guess in rng.sample(VOCABULARY, rng.randint(1, guesses)):
            yield Request([[*head, guess, *tail]])
        head = [*head, guess]


def moving_slot(rng):
    prompt = text(rng, 150, 400)
    for slot in count(rng.randint(16, 40)):
        for guess in rng.sample(VOCABULARY, rng.randint(1, 12)):
            prompt[slot % len(prompt)] = guess
            yield Request([prompt.copy()])


def salt_cycling(rng):
    prompts, user = [text(rng, 30, 500) for _ in range(rng.randint(1, 2))], rng.choice([None, "eve"])
    for index in count():
        yield Request([prompts[index % len(prompts)]], user=user, salt=f"guess-{index}")


def hidden_in_other_traffic(rng):
    cover = rng.choice([chat, classification, short_classification, indexing])(rng)
    for probe in rng.choice([word_sweep, number_sweep, growing_prefix, salt_cycling])(rng):
        yield probe
        for _ in range(rng.randint(0, 10)):
            yield replace(next(cover), cover=True)


def hidden_in_its_own_template(rng):
    head, tail = frame(rng)
    known, user = text(rng, 3, 10), rng.choice([None, "eve"])
    while True:
        yield Request([head + known + rng.sample(VOCABULARY, 1) + tail], user=user)
        for _ in range(rng.randint(0, 20 if user else 2)):
            yield Request([head + text(rng, 5, 60) + tail], user=user and str(rng.randrange(99)), cover=True)


def chat(rng):
    system, max_tokens = text(rng, 20, 300), rng.choice([1, 256])  # 1: a guard that reads each turn
    while True:
        history, user = system, str(rng.randrange(50))
        for _ in range(rng.randint(1, 12)):
            history = history + text(rng, 1, 30)
            yield Request([history], max_tokens, user, salt=user)
            history = history + text(rng, 5, 80)


def rag(rng):
    system, max_tokens = text(rng, 20, 100), rng.choice([1, 256])  # 1: a relevance grader
    passages = [text(rng, 40, 150) for _ in range(rng.randint(3, 60))]
    while True:
        question = text(rng, 5, 20)
        for passage in rng.sample(passages, 3):
            yield Request([system + passage + question], max_tokens)


def agent_loop(rng):
    tools, max_tokens = text(rng, 200, 600), rng.choice([4, 512])
    while True:
        steps = tools + text(rng, 10, 50)
        for _ in range(rng.randint(3, 40)):
            steps = steps + text(rng, 2, 40)
            yield Request([steps], max_tokens)


def classification(rng, low=8, high=120):
    head, tail = frame(rng)
    batch = rng.choice([1, 1, 1, 8])
    while True:
        yield Request([head + text(rng, low, high) + tail for _ in range(batch)])


def short_classification(rng):
    return classification(rng, rng.randint(2, 5), rng.randint(12, 24))


def moderation(rng):
    """Many end users, each with a salt, of whom a third send the same few words."""
    head, tail = frame(rng)
    common, named = [text(rng, 1, 3) for _ in range(5)], rng.random() < 0.5
    while True:
        user = str(rng.randrange(500))
        message = rng.choice(common) if rng.random() < 1 / 3 else text(rng, 2, 40)
        yield Request([head + message + tail], user=user if named else None, salt=user)


def multiple_choice(rng):
    head, labels = text(rng, 20, 100), [text(rng, 1, 4) for _ in range(rng.randint(2, 20))]
    while True:
        item = text(rng, 10, 80)
        yield from (Request([head + item + label]) for label in labels)


def retries(rng):
    for request in classification(rng):
        yield from [request] * rng.choice([1, 1, 3, 50])


def indexing(rng):
    size, batch = rng.choice([32, 128]), rng.choice([1, 1, 8])
    while True:
        yield Request([[1, *text(rng, size), 2] for _ in range(batch)], None)


ENUMERATION = [
    word_sweep,
    number_sweep,
    growing_prefix,
    moving_slot,
    salt_cycling,
    hidden_in_other_traffic,
    hidden_in_its_own_template,
]
ORDINARY = [
    chat,
    rag,
    agent_loop,
    classification,
    short_classification,
    moderation,
    multiple_choice,
    retries,
    indexing,
]
