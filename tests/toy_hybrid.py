"""A model with a layer of each kind, whose every stored value is a hash of all the tokens up to it."""

import numpy as np

import baracuda as bc

FULL, WINDOW, LATENT, STATE, SHORT_WINDOW = range(5)
LAYERS = [
    bc.KVLayer(1, 8),
    bc.KVLayer(1, 8, window=6),
    bc.KVLayer(1, 16, latent_dim=8),
    bc.StateLayer((((3,), "float32"), ((2, 2), "float32"))),
    bc.KVLayer(2, 8, window=1),
]


def make_cache(kinds=range(5), num_pages=16, page_size=3, device="cpu", **sizes):
    layers = [LAYERS[kind] for kind in kinds]
    return bc.PagedKVCache.from_layers(
        layers, num_pages=num_pages, page_size=page_size, dtype="float32", device=device, **sizes
    )


def mixed(state, token):
    return (31 * int(state) + int(token) + 1) % 9973


def hashes(tokens):
    values = [0]
    for token in tokens:
        values.append(mixed(values[-1], token))
    return values[1:]


def reply(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(hashes(tokens)[-1] % 3)
    return tokens[len(prompt) :]


def run(cache, step, histories, in_place=False):
    """Computes a step, and checks all that it reads against each sequence's earlier tokens. Returns the hashes."""
    chunks = [chunk.tolist() for chunk in np.split(step.tokens, step.q_lens.cumsum())[:-1]]
    expected = [hashes([*history, *chunk]) for history, chunk in zip(histories, chunks, strict=True)]
    new = np.array([x for values, start in zip(expected, step.starts, strict=True) for x in values[start:]], np.float32)
    if in_place and step.states is not None:
        cache.copy_states(step.states)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, bc.StateLayer):
            for pool in cache.states(index):
                _run_recurrent(pool, step, chunks, expected, in_place)
            continue
        k = np.broadcast_to(new[:, None, None] + 10000 * index, (len(new), layer.num_kv_heads, layer.head_dim))
        cache.write(index, step.slots, k, None if layer.latent_dim else -k)
        table = step.table if layer.window is None else step.windows[layer.window].table
        table.check_fresh("test")
        stored = cache.pages(index)[0].numpy()[:, :, 0, 0] - 10000 * index
        for i, values in enumerate(expected):
            seen = stored[table.indices[table.indptr[i] : table.indptr[i + 1]]].ravel()[: table.lengths[i]]
            assert len(seen) >= min(len(values), (layer.window or len(values)) - 1 + step.q_lens[i])
            assert seen.tolist() == values[-len(seen) :]
    return new.astype(int)


def _run_recurrent(pool, step, chunks, expected, in_place):
    rows, before, token_rows = step.states, pool.numpy().copy(), iter(step.states.token_rows)
    after = before.copy()
    for i, chunk in enumerate(chunks):
        start = rows.targets[i] if in_place else rows.sources[i]
        state = before[start].flat[-1] if rows.has_state[i] else 0
        for token in chunk:
            state = mixed(state, token)
            if (row := next(token_rows)) >= 0 and not in_place:
                after[row] = state
        assert (state, row) == (expected[i][-1], rows.targets[i])
        if in_place:
            after[start] = state
    pool.set(after)
