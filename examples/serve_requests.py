"""Requests that arrive, sample and leave on their own: `python examples/serve_requests.py [MODEL]`."""

import sys

from baracuda.models import Checkpoint, Engine, Model, Sampling, Tokenizer

checkpoint = Checkpoint(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = Tokenizer(checkpoint)
engine = Engine(Model.load(checkpoint), cache_tokens=1024)

arrivals = [
    ("Name a colour.", Sampling()),
    ("Write a line about rain.", Sampling(temperature=0.8, top_p=0.9, seed=1)),
    ("Count to five.", Sampling(repetition_penalty=1.1)),
]
questions = {}
while arrivals or engine.has_work:
    if arrivals:
        question, sampling = arrivals.pop(0)
        prompt = tokenizer.encode_chat(question)
        questions[engine.add(prompt, max_tokens=24, sampling=sampling, stop_tokens=checkpoint.stop_tokens)] = question
    for request in engine.step():
        if request.finish_reason:
            reply = "".join(tokenizer.stream(request.tokens, request.prompt))
            print(f"{questions[request]} -> {reply!r} ({request.finish_reason})")
print(engine.scheduler.counts())
