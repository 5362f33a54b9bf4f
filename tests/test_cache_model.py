"""Random use of a small cache, against a dictionary of token lists."""

import numpy as np
import pytest
import toy_hybrid as toy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import baracuda as bc

LAYERS, PAGES, PAGE_SIZE = 2, 10, 3
token_lists = st.lists(st.integers(0, 1), max_size=8)
picks = st.integers(0, 99)
has_sequences = precondition(lambda machine: machine.tokens)


def keys_of(tokens, salt, start=0):
    """[layers, T, 1, 8]. As in a model, a token's keys depend on all that came before it."""
    values = [hash((salt, *tokens[: end + 1])) % 9973 for end in range(start, len(tokens))]
    layers = np.arange(LAYERS)[:, None, None, None] * 10000
    return (layers + np.array(values).reshape(1, -1, 1, 1) + np.zeros(8)).astype(np.float32)


class CacheMachine(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(["greedy", "first_fit", "best_fit"]))
    def create(self, policy):
        self.cache = bc.PagedKVCache(
            num_layers=LAYERS,
            num_kv_heads=1,
            head_dim=8,
            num_pages=PAGES,
            page_size=PAGE_SIZE,
            dtype="float32",
            device="cpu",
        )
        self.manager = bc.BlockManager(self.cache, policy=policy)
        self.tokens, self.salts, self.keys = {}, {}, {}
        self.tables = []

    def pick(self, number):
        return list(self.tokens)[number % len(self.tokens)]

    def layout(self):
        return self.cache.stats(), {seq: self.cache.page_ids(seq) for seq in self.tokens}

    def track(self, seq, tokens, salt, keys):
        self.tokens[seq], self.salts[seq], self.keys[seq] = list(tokens), salt, keys
        self.manager.set_priority(seq, seq % 3)

    def grow(self, seq, tokens):
        start = len(self.tokens[seq])
        self.tokens[seq] += tokens
        keys = keys_of(self.tokens[seq], self.salts[seq], start)
        self.keys[seq] = np.concatenate([self.keys[seq], keys], axis=1)
        return keys

    @rule(ones=st.integers(0, 7), rest=token_lists, salt=st.integers(0, 1))
    def allocate_with_prefix(self, ones, rest, salt):
        prompt = [1] * ones + rest
        seq = self.cache.allocate(tokens=prompt, salt=salt)
        reused = self.cache.length(seq)
        assert reused < max(len(prompt), 1)
        self.track(seq, prompt[:reused], salt, keys_of(prompt[:reused], salt))
        self.append(len(self.tokens) - 1, prompt[reused:])
        self.publish(len(self.tokens) - 1)

    @has_sequences
    @rule(number=picks, tokens=token_lists)
    def append(self, number, tokens):
        seq, before = self.pick(number), self.layout()
        if self.cache.pages_needed([seq], [len(tokens)]) > self.cache.free_pages:
            with pytest.raises(bc.OutOfPages):
                self.cache.append(seq, keys_of(tokens, 0), keys_of(tokens, 0))
            assert self.layout() == before
        else:
            keys = self.grow(seq, tokens)
            self.cache.append(seq, keys, -keys)

    @has_sequences
    @rule(growth=st.lists(st.tuples(picks, token_lists), min_size=1, max_size=4))
    def reserve_and_write(self, growth):
        growth = {self.pick(number): tokens for number, tokens in growth}
        seqs, counts = list(growth), [len(tokens) for tokens in growth.values()]
        needed, free, before = self.cache.pages_needed(seqs, counts), self.cache.free_pages, self.layout()
        if needed > free:
            with pytest.raises(bc.OutOfPages):
                self.manager.extend(seqs, counts)
            assert self.layout() == before
            return
        slots = self.manager.extend(seqs, counts)
        assert self.cache.free_pages == free - needed
        keys = np.concatenate([self.grow(seq, tokens) for seq, tokens in growth.items()], axis=1)
        for layer in range(LAYERS):
            self.cache.write(layer, slots, keys[layer], -keys[layer])
        self.tables.append((seqs, self.cache.page_table(seqs)))

    @has_sequences
    @rule(number=picks)
    def publish(self, number):
        seq = self.pick(number)
        if np.array_equal(self.keys[seq], keys_of(self.tokens[seq], self.salts[seq])):  # not so after every keep
            self.cache.publish(seq, self.tokens[seq])

    @has_sequences
    @rule(number=picks)
    def fork(self, number):
        seq = self.pick(number)
        self.track(self.cache.fork(seq), self.tokens[seq], self.salts[seq], self.keys[seq])

    @has_sequences
    @rule(number=picks, length=picks)
    def truncate(self, number, length):
        seq = self.pick(number)
        length %= len(self.tokens[seq]) + 1
        self.cache.truncate(seq, length)
        self.track(seq, self.tokens[seq][:length], self.salts[seq], self.keys[seq][:, :length])

    @has_sequences
    @rule(number=picks, start=picks, indices=st.sets(st.integers(0, 8)))
    def keep(self, number, start, indices):
        seq, before = self.pick(number), self.layout()
        start %= len(self.tokens[seq]) + 1
        indices = sorted(index for index in indices if start + index < len(self.tokens[seq]))
        try:
            self.cache.keep(seq, start, indices)
        except bc.OutOfPages:
            assert self.layout() == before
            return
        kept = [*range(start), *(start + index for index in indices)]
        self.track(seq, [self.tokens[seq][index] for index in kept], self.salts[seq], self.keys[seq][:, kept])

    @has_sequences
    @rule(number=picks)
    def free(self, number):
        seq = self.pick(number)
        self.cache.free(seq)
        del self.tokens[seq]
        with pytest.raises(bc.InvalidInput, match="unknown or freed"):
            self.cache.free(seq)

    @rule(num_tokens=st.integers(0, 20), below=st.integers(0, 3))
    def evict(self, num_tokens, below):
        before = self.layout()
        try:
            victims = self.manager.evict(num_tokens, below_priority=below)
        except bc.OutOfPages:
            assert self.layout() == before
            return
        assert self.manager.can_allocate(num_tokens)
        for seq in victims:
            assert seq % 3 < below
            del self.tokens[seq]

    @rule(budget=st.none() | st.integers(0, 2))
    def defragment(self, budget):
        before, pages = self.layout()
        misplaced = len({page for held in pages.values() for page in held if page >= before.used_pages})
        report = self.cache.defragment(max_pages=budget)
        assert report.pages_moved == (misplaced if budget is None else min(misplaced, budget))
        assert (report.fragmentation_after == 0) == (report.pages_moved == misplaced)
        assert self.cache.stats().cached_pages == before.cached_pages

    @invariant()
    def data_is_intact(self):
        for seq in self.tokens:
            for layer in range(LAYERS):
                k, v = self.cache.read(seq, layer)
                assert np.array_equal(k, self.keys[seq][layer])
                assert np.array_equal(v, -k)

    @invariant()
    def no_page_leaks(self):
        stats, pages = self.layout()
        held = set().union(*pages.values())
        assert (stats.used_pages, stats.free_pages) == (len(held), PAGES - len(held))
        assert stats.num_sequences == len(self.tokens)
        assert stats.fragmentation == (1 - len(held) / (max(held) + 1) if held else 0)

    @invariant()
    def a_fresh_table_names_the_right_pages(self):
        for seqs, table in self.tables[-3:]:
            try:
                table.check_fresh("test")
            except bc.InvalidInput:
                continue
            for seq, pages in zip(seqs, np.split(table.indices, table.indptr[1:-1]), strict=True):
                assert self.cache.page_ids(seq)[: len(pages)] == pages.tolist()


class KindsMachine(RuleBasedStateMachine):
    """Full, window, latent and state layers in one cache. Each step checks all that it reads."""

    @initialize(window_pages=st.sampled_from([6, 16]), state_rows=st.sampled_from([4, 12]))
    def create(self, window_pages, state_rows):
        self.cache = toy.make_cache(page_size=PAGE_SIZE, window_pages=window_pages, state_rows=state_rows)
        self.tokens = {}
        self.ends = {}  # the lengths at which each sequence has a state

    def pick(self, number):
        return list(self.tokens)[number % len(self.tokens)]

    def tables(self, seqs):
        return [self.cache.page_table(seqs, window=window) for window in (None, 6, 1)]

    def layout(self):
        return self.cache.stats(), [table.indices.tolist() for table in self.tables(list(self.tokens))]

    @rule(ones=st.integers(0, 3), rest=token_lists, keep=st.booleans())
    def start_with_prefix(self, ones, rest, keep):
        """It stops at the end of a page, where its state can be reused."""
        prompt = [1] * (PAGE_SIZE * ones) + rest
        seq = self.cache.allocate(tokens=prompt)
        reused = self.cache.length(seq)
        self.tokens[seq], self.ends[seq] = prompt[:reused], [reused]
        for end in PAGE_SIZE * ones, len(prompt):
            if chunk := prompt[len(self.tokens[seq]) : end]:
                self.step([(-1, chunk)], in_place=True)
                self.publish(-1)
        if not keep:
            self.free(-1)

    @has_sequences
    @rule(growth=st.lists(st.tuples(picks, token_lists.filter(len)), min_size=1, max_size=3), in_place=st.booleans())
    def step(self, growth, in_place):
        growth, before = {self.pick(number): tokens for number, tokens in growth}, self.layout()
        packed = [token for tokens in growth.values() for token in tokens]
        try:
            step = self.cache.reserve_step(list(growth), list(map(len, growth.values())), packed)
        except bc.OutOfPages:
            assert self.layout() == before
            return
        toy.run(self.cache, step, [self.tokens[seq] for seq in growth], in_place)
        self.cache.mark_written(step.seqs)
        for seq, tokens in growth.items():
            self.tokens[seq] = self.tokens[seq] + tokens
            self.ends[seq] = [*self.ends[seq], len(self.tokens[seq])]

    @has_sequences
    @rule(number=picks)
    def trim(self, number):
        seq = self.pick(number)
        self.cache.trim(seq)
        self.ends[seq] = self.ends[seq][-1:]
        assert len(self.cache.read(seq, toy.WINDOW)[0]) < 6 - 1 + PAGE_SIZE

    @has_sequences
    @rule(number=picks)
    def publish(self, number):
        self.cache.publish(self.pick(number), self.tokens[self.pick(number)])

    @has_sequences
    @rule(number=picks)
    def fork(self, number):
        seq, used = self.pick(number), self.cache.stats().used_bytes
        child = self.cache.fork(seq)
        self.tokens[child], self.ends[child] = self.tokens[seq], self.ends[seq]
        assert self.cache.stats().used_bytes == used

    @has_sequences
    @rule(number=picks, place=picks, to_an_end=st.booleans())
    def truncate(self, number, place, to_an_end):
        seq, before = self.pick(number), self.layout()
        ends = self.ends[seq]
        length = ends[place % len(ends)] if to_an_end else place % (ends[-1] + 1)
        if length and length not in ends:
            with pytest.raises(bc.InvalidInput, match="its state"):
                self.cache.truncate(seq, length)
            assert self.layout() == before
            return
        self.cache.truncate(seq, length)
        self.tokens[seq], self.ends[seq] = self.tokens[seq][:length], [end for end in ends if end <= length] or [0]

    @has_sequences
    @rule(number=picks)
    def free(self, number):
        self.cache.free(seq := self.pick(number))
        del self.tokens[seq]

    @rule(budget=st.none() | st.integers(0, 2))
    def defragment(self, budget):
        report = self.cache.defragment(max_pages=budget)
        assert report.fragmentation_after == 0 or report.pages_moved == budget

    @invariant()
    def data_is_intact_and_nothing_leaks(self):
        pools, rows = [pool.numpy() for pool in self.cache.states(toy.STATE)], set()
        for seq, tokens in self.tokens.items():
            values = toy.hashes(tokens)
            for layer in toy.FULL, toy.WINDOW, toy.LATENT:
                stored = (self.cache.read(seq, layer)[0][:, 0, 0] - 10000 * layer).tolist()
                assert stored == values[len(values) - len(stored) :]
                assert len(stored) >= (min(len(values), 6 - 1) if layer == toy.WINDOW else len(values))
            held = self.cache.ledger.recurrent.held[seq].pages
            for row, end in zip(held, filter(None, self.ends[seq]), strict=True):
                assert all((pool[row] == values[end - 1]).all() for pool in pools)
                rows.add(row)
        pages = [len(set(table.indices)) for table in self.tables(list(self.tokens))]
        floats = PAGE_SIZE * np.dot(pages, [2 * 8 + 16, 2 * 8, 2 * 2 * 8]) + len(rows) * (3 + 2 * 2)
        assert self.cache.stats().used_bytes == 4 * floats


TestKinds = KindsMachine.TestCase
TestKinds.settings = settings(max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None)
TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=60, stateful_step_count=40, derandomize=True, deadline=None, database=None)
