"""The small parts of generation, against brute force."""

import random

import numpy as np
from samples import world

from jax_rwkv import tokenizer
from jax_rwkv.generation._cache import PrefixCache
from jax_rwkv.generation._text import TextStream


def streamed(vocabulary, groups, stops):
    stream, shown = TextStream(vocabulary.decoder(), stops), []
    for i, tokens in enumerate(groups):
        shown.append(stream.add(tokens, final=i == len(groups) - 1))
        if stream.stopped:
            break
    return shown, stream.stopped


def test_a_blank_line_stops_whichever_ids_spell_it():
    for before in ("好。", "So ", "So", "𓀁"):
        groups = [[token] for token in world().encode(before + "\n\nUser: more")]
        shown, stopped = streamed(world(), groups, ["\n\n"])
        assert ("".join(shown), stopped) == (before, True)


def test_only_what_may_begin_a_stop_string_is_held_back():
    groups = [b"a\n", b"\n", b"\nU", b"p", b"\n"]
    assert streamed(tokenizer.load("bytes"), groups, ["\n\nUser:"]) == (
        ["a", "", "\n", "\n\nUp", "\n"],
        False,
    )


def test_the_text_does_not_depend_on_where_tokens_end():
    rng, vocabulary = random.Random(0), tokenizer.load("bytes")
    for _ in range(2000):
        text, *stops = ("".join(rng.choices("aab好", k=rng.randint(1, n))) for n in (12, 5, 5))
        data = text.encode()
        cuts = sorted(rng.choices(range(len(data)), k=rng.randrange(9)))
        groups = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        expected = text, False
        for end in reversed(range(len(text) + 1)):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(lengths)], True
        shown, stopped = streamed(vocabulary, groups, stops)
        assert ("".join(shown), stopped) == expected


def test_the_cache_finds_the_longest_prefix():
    rng, cache, added = random.Random(0), PrefixCache(range(1000)), {}
    for _ in range(1000):
        tokens = tuple(rng.choices([0, 1, 256, 65536], k=rng.randint(1, 8)))
        longest = max((key for key in added if tokens[: len(key)] == key), key=len, default=None)
        shared = max(
            (n for key in added for n in range(len(key) + 1) if key[:n] == tokens[:n]), default=0
        )
        assert cache.find(np.array(tokens)) == (added.get(longest), len(longest or ()), shared)
        if rng.random() < 0.2:
            added.setdefault(tokens, cache.add(np.array(tokens)))
    assert sorted(added.values()) == list(range(len(added)))
